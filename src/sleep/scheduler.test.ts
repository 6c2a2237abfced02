import { timestampFromMs, timestampMs } from "@bufbuild/protobuf/wkt";
import { beforeEach, describe, expect, test } from "vitest";
import { type TestNode, testNode } from "../../test/model/test-node.js";
import { BaristaError } from "../core/errors.js";
import {
  ErrorReason,
  EventType,
  InstanceState,
  TtlAction,
} from "../gen/barista/node/v1alpha1/node_pb.js";

let node: TestNode;
beforeEach(async () => {
  node = await testNode();
});

const now = () => node.world.clock.now();
const inMs = (ms: number) => timestampFromMs(now() + ms);
const warningsOf = (id: string) => node.events(id, EventType.TTL_WARNING);
const wakesOf = (id: string) => node.events(id, EventType.WAKE_FIRED);

describe("a TTL", () => {
  test.each([
    ["pause", TtlAction.PAUSE, "PAUSED"],
    ["stop", TtlAction.STOP, "STOPPED"],
    ["destroy", TtlAction.DESTROY, "DESTROYED"],
  ] as const)(
    "warns once, and then has the node %s the instance",
    async (kind, ttlAction, state) => {
      const id = await node.create({ ttlSeconds: 1n, ttlAction });
      expect(node.get(id).ttlDeadline).toBeUndefined();
      await node.start(id);
      await node.untilState(id, state);
      expect(warningsOf(id)).toMatchObject([
        { opId: "", message: expect.stringContaining(`the TTL will ${kind} the instance`) },
        { message: "the TTL has passed" },
      ]);
      expect(await node.ended(warningsOf(id)[1])).toMatchObject({ kind, degraded: "" });
      expect(node.world.machines.get(id)?.sandbox).toBeUndefined();
    },
  );

  test("stops what cannot keep its memory, and says so", async () => {
    const id = await node.run({ runtime: "plain", ttlSeconds: 1n });
    await node.untilState(id, "STOPPED");
    expect((await node.ended(warningsOf(id)[1])).degraded).toContain("cannot keep memory");
  });

  test("is whole again after a resume", async () => {
    const id = await node.run({ ttlSeconds: 3600n });
    await node.pass(5000);
    await node.pause(id);
    const resumedAfterMs = now();
    await node.resume(id);
    expect(timestampMs(node.get(id).ttlDeadline)).toBeGreaterThanOrEqual(
      resumedAfterMs + 3_600_000,
    );
  });

  test("that is huge ends in the year 9999, and not in the past", async () => {
    const id = await node.run({ ttlSeconds: 2n ** 64n - 1n, ttlAction: TtlAction.DESTROY });
    await node.pass(3000);
    const { policy, ttlDeadline } = node.get(id);
    expect(policy.ttlSeconds).toBe(2n ** 64n - 1n);
    expect(new Date(timestampMs(ttlDeadline)).getUTCFullYear()).toBe(9999);
    expect(warningsOf(id)).toEqual([]);
  });

  test("begins when the instance is ready, after a start and after a resume", async () => {
    const id = await node.create({ ttlSeconds: 1n, process: { readyCmd: ["ready"] } });
    for (const wake of [node.start, node.resume]) {
      node.world.readyRate = 0;
      await wake(id);
      await node.pass(3000);
      expect(node.stateOf(id)).toBe("RUNNING");
      node.world.readyRate = 1;
      await node.pass(3000);
      expect(node.stateOf(id)).toBe("PAUSED");
    }
  });

  test("is not restarted by a look at the commands, which wakes nothing either", async () => {
    const instanceId = await node.run({}, { ttlSeconds: 2n, wakeOnUse: true });
    const { ttlDeadline } = node.get(instanceId);
    await node.pass(1000);
    await node.call("listProcesses", { instanceId });
    expect(node.get(instanceId).ttlDeadline).toEqual(ttlDeadline);
    await node.untilState(instanceId, "PAUSED");
    expect(await node.refusal("listProcesses", { instanceId })).toContain("it is PAUSED");
    await node.call("listProcesses", { instanceId, isUse: true });
    expect(node.stateOf(instanceId)).toBe("RUNNING");
  });
});

describe("a deadline", () => {
  const setDeadline = (id: string, deadlineAction: TtlAction, leadMs = 1000) =>
    node.update(id, { deadline: inMs(leadMs), deadlineAction });

  test("warns once, however many checkpoints follow", async () => {
    const instanceId = await node.run();
    await setDeadline(instanceId, TtlAction.PAUSE);
    await node.done("checkpointInstance", { instanceId });
    await node.untilState(instanceId, "PAUSED");
    expect(warningsOf(instanceId)).toHaveLength(2);
  });

  test("that passes during a drain acts once the instance is back", async () => {
    const id = await node.run();
    await node.call("drainNode");
    await setDeadline(id, TtlAction.STOP);
    await node.pass(3000);
    await node.restart();
    await node.untilState(id, "STOPPED");
  });

  test("to stop lapses in a pause, and one to destroy acts there, after a restart too", async () => {
    const id = await node.run();
    await node.pause(id);
    await setDeadline(id, TtlAction.STOP);
    await node.until(() => !node.get(id).policy.deadline);
    expect(node.stateOf(id)).toBe("PAUSED");

    await setDeadline(id, TtlAction.DESTROY);
    await node.restart();
    await node.untilState(id, "DESTROYED");
    expect(node.read.snapshots(id)).toEqual([]);
  });

  test("that has passed in a pause unnoticed does not end the next resume", async () => {
    const id = await node.run();
    await node.pause(id);
    await setDeadline(id, TtlAction.STOP);
    // The node fails to clear it, and would try again in a second.
    await node.whileBroken(/^commit/, () => node.pass(1100));
    await node.resume(id);
    await node.pass(3000);
    expect([node.stateOf(id), node.get(id).policy.deadline]).toEqual(["RUNNING", undefined]);
  });

  test("that passes during a checkpoint acts when that has ended", async () => {
    const instanceId = await node.run();
    await setDeadline(instanceId, TtlAction.STOP);
    node.parts.requests.add(
      instanceId,
      { isEndless: false, cut() {} },
      new AbortController().signal,
    );
    const checkpoint = await node.done("checkpointInstance", { instanceId });
    expect(timestampMs(checkpoint.finishedAt) - timestampMs(checkpoint.createdAt)).toBeGreaterThan(
      1000,
    );
    await node.untilState(instanceId, "STOPPED");
  });
});

describe("an alarm", () => {
  const setAlarm = (instanceId: string, leadMs = 500) =>
    node.call("setWake", { instanceId, wakeAt: inMs(leadMs) });

  test("resumes a paused instance, starts a stopped one, and is only announced to a running one", async () => {
    const id = await node.run();
    const outcomes = [];
    for (const before of [node.pause, node.stop, () => {}]) {
      await before(id);
      const { wakeAt } = await setAlarm(id);
      await node.pass(1000);
      const { message, opId, at } = wakesOf(id).at(-1);
      expect([node.stateOf(id), node.get(id).wakeAt]).toEqual(["RUNNING", undefined]);
      expect(timestampMs(at)).toBeGreaterThanOrEqual(timestampMs(wakeAt));
      outcomes.push([message, opId !== "", node.wasRestored(id)]);
    }
    expect(outcomes).toEqual([
      ["the alarm", true, true],
      ["the alarm", true, false],
      ["the alarm", false, false],
    ]);
  });

  test("that came due while the node was dead fires once", async () => {
    const id = await node.run();
    await node.pause(id);
    await setAlarm(id);
    node.world.clock.dropTimers();
    await node.pass(1000);
    await node.restart();
    await node.untilState(id, "RUNNING");
    await node.pause(id);
    await node.restart();
    await node.pass(3000);
    expect([node.get(id).wakeAt, wakesOf(id).length]).toEqual([undefined, 1]);
  });

  test("waits for room, and says so once", async () => {
    const id = await node.run();
    await node.pause(id);
    const large = await node.run({ resources: { memMib: 1024n } });
    await setAlarm(id);
    await node.pass(5000);
    expect(node.events(id, EventType.DEGRADATION)).toMatchObject([
      { message: expect.stringContaining("the alarm must wait: There is no room") },
    ]);
    await node.stop(large);
    await node.untilState(id, "RUNNING");
  });

  test("rings again when etcd or the bucket has failed its wake", async () => {
    const id = await node.run();
    const { opId } = await node.pause(id);
    const { custody } = node.parts;
    const { confirm } = custody;
    custody.confirm = () => Promise.reject(new BaristaError(ErrorReason.FLEET_UNAVAILABLE, "down"));
    await setAlarm(id);
    await node.pass(25_000);
    expect([node.stateOf(id), wakesOf(id).length]).toEqual(["PAUSED", 2]);
    expect(node.read.instance(id).restOpId).toBe(opId);
    custody.confirm = confirm;
    await node.pass(11_000);
    expect([node.stateOf(id), node.wasRestored(id)]).toEqual(["RUNNING", true]);
  });

  test("can be moved and cleared, but not set in the past, and a fork has none", async () => {
    const instanceId = await node.run();
    await setAlarm(instanceId, 600_000);
    const { wakeAt } = await setAlarm(instanceId, 3_600_000);
    expect(await node.refusal("setWake", { instanceId, wakeAt: inMs(-1) })).toMatch(
      /^INVALID_SPEC.*must lie between now/,
    );
    const fork = await node.fork(await node.snapshot(instanceId));
    expect(node.get(fork.instanceId).wakeAt).toBeUndefined();
    expect(node.get(instanceId).wakeAt).toEqual(wakeAt);
    expect((await node.call("setWake", { instanceId })).wakeAt).toBeUndefined();
  });
});

describe("a lease", () => {
  const lease = (instanceId: string, lease: string, seconds: number, rest = {}) =>
    node.call("keepAwake", { instanceId, lease, seconds, ...rest });

  test("holds off the TTL across a restart, until the last holder ends it", async () => {
    const id = await node.run({ ttlSeconds: 1n });
    await lease(id, "first", 600);
    await lease(id, "second", 600);
    await lease(id, "first", 0);
    await node.restart();
    await node.pass(5000);
    const { leases, ttlDeadline } = node.get(id);
    expect(node.stateOf(id)).toBe("RUNNING");
    expect(leases).toMatchObject([{ name: "second", expiresAt: ttlDeadline }]);
    await lease(id, "second", 0);
    await node.pass(1500);
    expect(node.stateOf(id)).toBe("PAUSED");
  });

  test("can wake the instance, and expires by itself", async () => {
    const id = await node.run({ ttlSeconds: 1n });
    await node.pause(id);
    expect((await lease(id, "", 60)).state).toBe(InstanceState.PAUSED);
    expect((await lease(id, "", 60, { wake: true })).state).toBe(InstanceState.RUNNING);
    const [{ expiresAt }] = (await lease(id, "", 2)).leases;
    await node.untilState(id, "PAUSED");
    expect(node.get(id).leases).toEqual([]);
    expect(timestampMs(warningsOf(id).at(-1).at)).toBeGreaterThanOrEqual(timestampMs(expiresAt));
  });

  test("has limits", async () => {
    const instanceId = await node.run();
    const refusal = (lease: string, seconds: number) =>
      node.refusal("keepAwake", { instanceId, lease, seconds });
    expect(await refusal("a b", 1)).toContain("letters, digits");
    expect(await refusal("", 86_401)).toContain("at most 86400 s");
    for (let n = 0; n < 64; n++) await lease(instanceId, `holder-${n}`, 600);
    expect(await refusal("one-more", 600)).toMatch(/^RESOURCES_EXHAUSTED/);
    expect((await lease(instanceId, "holder-0", 900)).leases).toHaveLength(64);
  });
});
