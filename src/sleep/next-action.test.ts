import { create } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { expect, test } from "vitest";
import { InstanceRecordSchema } from "../gen/barista/journal/v1/journal_pb.js";
import { InstanceState, TtlAction } from "../gen/barista/node/v1alpha1/node_pb.js";
import { nextAction } from "./next-action.js";

const { PAUSE, STOP, DESTROY } = TtlAction;

/** Times are in seconds. It is now 1000, and the instance was last used at 900. */
function decide(state: string, given: Record<string, number | boolean>): string {
  const { ttl = 0, ttlAction, deadline, deadlineAction, alarm, lease, idleAction } = given;
  const time = (seconds) => seconds && timestampFromMs(seconds * 1000);
  const ms = (seconds) => seconds && seconds * 1000;
  const record = create(InstanceRecordSchema, {
    resumeAtStart: given.drained,
    instance: {
      state: InstanceState[state],
      spec: { idleAction },
      policy: { ttlSeconds: BigInt(ttl), ttlAction, deadline: time(deadline), deadlineAction },
      wakeAt: time(alarm),
      leases: lease ? [{ expiresAt: time(lease) }] : [],
    },
  });
  const uses = {
    holds: given.holds ?? 0,
    lastUseMs: 900_000,
    startupEndMs: ms(given.startupEnd),
    isDeclaredIdle: !!given.idle,
  };
  const history = {
    warnedOfMs: { "the TTL": ms(given.warnedOf), "the deadline": ms(given.warnedOf) },
    retryAtMs: { "the alarm": ms(given.alarmRetry) },
  };
  const action = nextAction(record, uses, history, 1_000_000);
  return action ? `${action.kind} at ${action.atMs / 1000} for ${action.cause}` : "nothing";
}

// biome-ignore format: one row is one rule
test.each([
  ["RUNNING", {}, "nothing"],

  // A TTL warns a minute ahead, or a quarter of it, and then acts.
  ["RUNNING", { ttl: 600 }, "warn at 1440 for the TTL"],
  ["RUNNING", { ttl: 120 }, "warn at 990 for the TTL"],
  ["RUNNING", { ttl: 600, warnedOf: 1500 }, "pause at 1500 for the TTL"],
  ["RUNNING", { ttl: 600, warnedOf: 1500, ttlAction: STOP }, "stop at 1500 for the TTL"],
  ["RUNNING", { ttl: 600, warnedOf: 1500, ttlAction: DESTROY }, "destroy at 1500 for the TTL"],
  ["RUNNING", { ttl: 600, warnedOf: 1200 }, "warn at 1440 for the TTL"],
  ["RUNNING", { ttl: 600, holds: 1 }, "warn at 1540 for the TTL"],
  ["RUNNING", { ttl: 600, startupEnd: 1200 }, "warn at 1740 for the TTL"],
  ["RUNNING", { ttl: 600, lease: 2000 }, "warn at 1940 for the TTL"],
  ["RUNNING", { ttl: 600, lease: 1100 }, "warn at 1440 for the TTL"],
  ["CHECKPOINTING", { ttl: 600 }, "nothing"],
  ["PAUSED", { ttl: 600, ttlAction: DESTROY }, "nothing"],

  // An idle declaration acts at once, unless something holds the instance.
  ["RUNNING", { idle: true }, "nothing"],
  ["RUNNING", { idleAction: PAUSE }, "nothing"],
  ["RUNNING", { idle: true, idleAction: 0 }, "pause at 0 for the idle declaration"],
  ["RUNNING", { idle: true, idleAction: STOP }, "stop at 0 for the idle declaration"],
  ["RUNNING", { idle: true, idleAction: PAUSE, holds: 1 }, "nothing"],
  ["RUNNING", { idle: true, idleAction: PAUSE, lease: 1100 }, "pause at 1100 for the idle declaration"],
  ["RUNNING", { idle: true, idleAction: PAUSE, startupEnd: 1200 }, "pause at 1200 for the idle declaration"],

  // A deadline heeds no use. One to pause or stop lapses in a sleep, and one to destroy does not.
  ["RUNNING", { deadline: 1100 }, "warn at 1040 for the deadline"],
  ["RUNNING", { deadline: 1100, warnedOf: 1100, holds: 1, lease: 2000 }, "pause at 1100 for the deadline"],
  ["PAUSED", { deadline: 1100, deadlineAction: STOP }, "clear at 1100 for the deadline"],
  ["FAILED", { deadline: 1100 }, "clear at 1100 for the deadline"],
  ["PAUSED", { deadline: 1100, drained: true }, "nothing"],
  ["PAUSING", { deadline: 1100 }, "nothing"],
  ["PAUSING", { deadline: 1100, warnedOf: 1100, deadlineAction: DESTROY }, "destroy at 1100 for the deadline"],
  ["STOPPED", { deadline: 1100, warnedOf: 1100, deadlineAction: DESTROY }, "destroy at 1100 for the deadline"],
  ["DESTROYING", { deadline: 1100, deadlineAction: DESTROY }, "nothing"],

  // An alarm has the instance run, and waits out an operation.
  ["PAUSED", { alarm: 1100 }, "resume at 1100 for the alarm"],
  ["STOPPED", { alarm: 1100 }, "start at 1100 for the alarm"],
  ["CREATED", { alarm: 1100 }, "start at 1100 for the alarm"],
  ["RUNNING", { alarm: 1100 }, "clear at 1100 for the alarm"],
  ["FAILED", { alarm: 1100 }, "clear at 1100 for the alarm"],
  ["PAUSING", { alarm: 1100 }, "nothing"],
  ["DESTROYED", { alarm: 1100 }, "nothing"],

  // The earliest comes first, and one that was refused does not hide the others.
  ["RUNNING", { ttl: 600, alarm: 1450, deadline: 1400 }, "warn at 1340 for the deadline"],
  ["PAUSED", { alarm: 990, alarmRetry: 1001 }, "resume at 1001 for the alarm"],
  ["PAUSED", { alarm: 990, alarmRetry: 1001, deadline: 995 }, "clear at 995 for the deadline"],
])("%s with %j: %s", (state, given, expected) => {
  expect(decide(state, given)).toBe(expected);
});
