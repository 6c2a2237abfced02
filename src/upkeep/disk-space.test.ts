import { expect, test } from "vitest";
import { Background } from "../core/background.js";
import { BaristaError } from "../core/errors.js";
import { ErrorReason, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { resumeDrained } from "../sleep/drain.js";
import { watchDiskSpace } from "./disk-space.js";

/** Watches a full disk for one turn, and gives the instances that were paused and what was logged. */
async function oneTurn(faults: { adjusting?: Error; pausingFirst?: Error }) {
  const stop = new AbortController();
  const [paused, logged]: string[][] = [[], []];
  const running = ["a", "b", "c"].map((instanceId) => ({ instance: { spec: { instanceId } } }));
  const parts = {
    clock: { now: () => 0, sleep: async () => stop.abort() },
    log: { warn: ({ error }: { error: string }) => logged?.push(error) },
    journal: { read: { instances: () => running } },
    sandboxes: { runtimeOf: () => ({ snapshots: {} }) },
    capacity: {
      adjustReserve: async () => faults.adjusting && Promise.reject(faults.adjusting),
      reserve: { space: () => ({ freeBytes: 0, reservedBytes: 1 << 30 }) },
    },
  };
  async function submit(_: unknown, { instanceId }: { instanceId: string }) {
    if (instanceId === "a" && faults.pausingFirst) throw faults.pausingFirst;
    paused?.push(instanceId);
  }
  const background = new Background(parts.clock, parts.log, stop.signal);
  await watchDiskSpace(
    { ...parts, engine: { submit }, verbs: {} },
    background,
    Promise.resolve([]),
  );
  return { paused, logged };
}

test("a reserve that cannot be adjusted keeps no instance from being paused", async () => {
  expect(await oneTurn({ adjusting: new Error("fallocate failed") })).toEqual({
    paused: ["a", "b", "c"],
    logged: ["fallocate failed"],
  });
});

test("a pause that is refused keeps no other instance from being paused", async () => {
  expect(await oneTurn({ pausingFirst: new Error("It is busy.") })).toEqual({
    paused: ["b", "c"],
    logged: ["It is busy."],
  });
});

test("an instance that has no room to resume at the node's start is resumed once it has", async () => {
  const stop = new AbortController();
  const instance = { state: InstanceState.PAUSED, spec: { instanceId: "a" } };
  const record = { instance, resumeAtStart: true };
  let [turns, resumes] = [0, 0];
  async function sleep() {
    await new Promise(setImmediate);
    if (++turns === 10) stop.abort();
  }
  const parts = {
    clock: { now: Date.now, sleep },
    journal: {
      read: { scanInstances: () => [record], instance: () => record, openOperationOn() {} },
      degrade: async () => {},
    },
    capacity: { adjustReserve: async () => {}, reserve: { space: () => ({ freeBytes: 1 << 30 }) } },
  };
  async function submit() {
    if (turns < 5) throw new BaristaError(ErrorReason.RESOURCES_EXHAUSTED, "There is no room.");
    resumes++;
  }
  const needs = { ...parts, engine: { submit, idle: async () => {} }, verbs: {} };
  const background = new Background(parts.clock, console, stop.signal);
  await watchDiskSpace(needs, background, resumeDrained(needs, stop.signal));
  expect(resumes).toBe(1);
});
