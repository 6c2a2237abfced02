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
  return swapIn(rules, "api.test", { token: key });
}

test("a value that looks like a placeholder or a pattern stays text, both ways", () => {
  const { headers, hide } = swapped(B, "barista_.*$&", `${A} ${B}`);
  expect(headers.token).toBe(`${B} barista_.*$&`);
  expect(hide(`${headers.token} barista_x`)).toBe(`${A} ${B} barista_x`);
});

test("a request cannot grow without bound", () => {
  expect(() => swapped("a".repeat(8000), "b", A.repeat(9))).toThrow("would add over");
});

test("only a header for credentials gets the value, and an answer never has it", () => {
  const credentials = ["authorization", "x-api-key", "apikey", "x-goog-api-key", "private-token"];
  const others = ["version", "idempotency-key", "x-amz-meta-token", "x-goog-meta-api-key"];
  const secrets = { A: { value: "the value", domains: ["api.test"] } };
  const rules = create(InstanceRulesSchema, { network: { secrets: { A: "A" } }, secrets });
  const given = Object.fromEntries([...credentials, ...others].map((name) => [name, A]));
  const { headers } = swapIn(rules, "api.test", given);
  expect(Object.keys(headers).filter((name) => headers[name] !== A)).toEqual(credentials);
  expect(swapIn(rules, "api.test", {}).hide("the value")).toBe(A);
});
