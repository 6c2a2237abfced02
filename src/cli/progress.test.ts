import { create, type MessageInitShape } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import { OperationSchema, OperationState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { Progress } from "./progress.js";

type Change = Omit<MessageInitShape<typeof OperationSchema>, "$typeName">;

function shown(changes: Change[], { isTTY = false, json = false } = {}): string {
  let text = "";
  const progress = new Progress({ isTTY, columns: 20, write: (more) => (text += more) }, json);
  for (const change of changes) {
    progress.show(create(OperationSchema, { opId: "OP", kind: "resume", ...change }));
  }
  return text;
}

const running = { state: OperationState.RUNNING, currentStep: "restore", progress: "1 of 900 MiB" };
const degraded = { state: OperationState.DONE, degraded: "cold boot" };

test("a terminal gets a line that fits it, and that is erased at the end", () => {
  expect(shown([running, running, { state: OperationState.FAILED }], { isTTY: true })).toBe(
    "\r\x1b[Kresume: restore: 1 \r\x1b[K",
  );
});

test("a degradation is always shown, also when the operation fails", () => {
  expect(shown([degraded])).toBe("resume: degraded: cold boot\n");
  expect(shown([{ ...degraded, state: OperationState.FAILED }])).toContain("cold boot");
});

test("under --json there is only the degradation, as JSON", () => {
  expect(JSON.parse(shown([running, degraded], { isTTY: true, json: true }))).toEqual({
    op_id: "OP",
    instance_id: "",
    kind: "resume",
    degraded: "cold boot",
  });
});

test("what a guest printed cannot control the terminal", () => {
  expect(shown([{ ...degraded, degraded: "hook said \x1b]0;hi\x07" }])).toContain("said ?]0;hi?");
});
