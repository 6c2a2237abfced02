import { EventEmitter } from "node:events";
import { expect, test } from "vitest";
import { OperationState } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { giveWayToWakes } from "../../upkeep/compaction.js";
import { breathing } from "./give-way.js";

test("a chore stands still until the last wake has ended, but not for ever", () => {
  const flags = { cancelled: new Int32Array(1), waking: new Int32Array(1) };
  const journal = new EventEmitter();
  const compactor = { giveWay: (isWaking) => flags.waking.fill(Number(isWaking)) };
  giveWayToWakes({ services: { journal, compactor } });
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
  const breathe = breathing(flags, () => now, wait);
  const nowAfterBreath = () => [breathe(), now][1];

  tell("pause", OperationState.RUNNING);
  expect(nowAfterBreath()).toBe(0);
  for (const kind of ["resume", "fork"]) tell(kind, OperationState.RUNNING);
  expect(nowAfterBreath()).toBe(200);
  tell("resume", OperationState.RUNNING);
  expect([nowAfterBreath(), nowAfterBreath()]).toEqual([2220, 2220]);
  flags.cancelled.fill(1);
  expect(breathe).toThrow("cancelled");
});
