import { create } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import { InstanceRulesSchema } from "../../gen/barista/egress/v1/egress_pb.js";
import { placeholderOf } from "../../network/secret-rules.js";
import { swapIn } from "./swaps.js";

const [A, B] = ["A", "B"].map(placeholderOf);

function swapped(a: string, b: string, key: string) {
  const domains = ["api.test"];
  const secrets = { A: { value: a, domains }, B: { value: b, domains } };
  const rules = create(InstanceRulesSchema, { network: { secrets: { A: "A", B: "B" } }, secrets });
  return swapIn(rules, "api.test", { key });
}

test("a value that looks like a placeholder or a pattern stays text, both ways", () => {
  const { headers, hide } = swapped(B, "barista_.*$&", `${A} ${B}`);
  expect(headers.key).toBe(`${B} barista_.*$&`);
  expect(hide(`${headers.key} barista_x`)).toBe(`${A} ${B} barista_x`);
});

test("a request cannot grow without bound", () => {
  expect(() => swapped("a".repeat(8000), "b", A.repeat(9))).toThrow("would add over");
});
