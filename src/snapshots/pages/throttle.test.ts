import { EventEmitter } from "node:events";
import { expect, test } from "vitest";
import { OperationState } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { giveWayToWakes } from "../../upkeep/compaction.js";
import { createThrottle } from "./throttle.js";

test("a background job stands still until the last wake has ended, but not for ever", () => {
  const flags = { cancelled: new Int32Array(1), waking: new Int32Array(1) };
  const journal = new EventEmitter();
  const compactor = { giveWay: (isWaking) => flags.waking.fill(Number(isWaking)) };
  giveWayToWakes({ journal, compactor });
  const tell = (kind, state) => journal.emit("operation", { opId: kind, kind, state });

  let now = 0;
  const plan = {
    100: () => tell("resume", OperationState.DONE),
    200: () => tell("fork", OperationState.FAILED),
  };
  const wait = (ms) => {
    now += ms;
    plan[now]?.();
  };
  const throttle = createThrottle(flags, () => now, wait);
  const nowAfterThrottle = () => [throttle(), now][1];

  tell("pause", OperationState.RUNNING);
  expect(nowAfterThrottle()).toBe(0);
  for (const kind of ["resume", "fork"]) tell(kind, OperationState.RUNNING);
  expect(nowAfterThrottle()).toBe(200);
  tell("resume", OperationState.RUNNING);
  expect([nowAfterThrottle(), nowAfterThrottle()]).toEqual([2220, 2220]);
  flags.cancelled.fill(1);
  expect(throttle).toThrow("cancelled");
});
