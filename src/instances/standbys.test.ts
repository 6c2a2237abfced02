import { timestampMs } from "@bufbuild/protobuf/wkt";
import { beforeEach, describe, expect, test } from "vitest";
import { rollingBack, type TestNode, testNode } from "../../test/model/test-node.js";
import { EventType, WakeKind } from "../gen/barista/node/v1alpha1/node_pb.js";
import { sweep } from "../upkeep/sweep.js";

const AN_HOUR = { standbySeconds: 3600 };

let node: TestNode;
beforeEach(async () => {
  node = await testNode();
});

async function inStandby(spec = {}) {
  const id = await node.run(spec, AN_HOUR);
  await node.pause(id);
  return id;
}

/** What the host has, which must be what a client is told. */
function isKept(id: string): boolean {
  const isFrozen = !!node.world.machines.get(id)?.sandbox?.isFrozen;
  expect(!!node.get(id).standbyUntil).toBe(isFrozen);
  return isFrozen;
}

async function wake(id: string): Promise<string> {
  const { wakeKind, degraded } = await node.resume(id, { requireMemory: true });
  expect(degraded).toBe("");
  return WakeKind[wakeKind];
}

test("a pause keeps no sandbox unless it or the policy asks, and the pause has the last word", async () => {
  const id = await node.run();
  const wakes = [];
  for (const [policy, asked] of [[0], [0, 60], [60], [60, 0]]) {
    await node.update(id, { standbySeconds: policy });
    await node.pause(id, { standbySeconds: asked });
    wakes.push(await wake(id));
  }
  expect(wakes).toEqual(["DISK", "STANDBY", "STANDBY", "DISK"]);
  const sources = node.events(id, EventType.RESTORED).map(({ message }) => message.split(" ")[0]);
  expect(sources).toEqual(["from=disk", "from=standby", "from=standby", "from=disk"]);
});

test("a pause of the disk alone keeps no sandbox, and cannot be asked to", async () => {
  const instanceId = await node.run({}, AN_HOUR);
  const both = { instanceId, keepMemory: false, ...AN_HOUR };
  expect(await node.refusal("pauseInstance", both)).toMatch(/^INVALID_SPEC/);
  await node.pause(instanceId, { keepMemory: false });
  expect(isKept(instanceId)).toBe(false);
  expect((await node.resume(instanceId)).wakeKind).toBe(WakeKind.COLD_BOOT);
});

test("a standby lasts for its time, through sweeps and a snapshot, and a fork has the same policy", async () => {
  const id = await node.run({}, { standbySeconds: 100 });
  await node.pause(id);
  const untilMs = timestampMs(node.get(id).standbyUntil);
  await node.wait(sweep(node.parts));
  await node.snapshot(id);
  const { instanceId: fork } = await node.fork(id, { requireMemory: true });
  expect(node.get(fork).policy.standbySeconds).toBe(100);
  await node.pass(untilMs - node.world.clock.now() - 1);
  expect(isKept(id)).toBe(true);
  await node.pass(1100);
  expect([isKept(id), await wake(id)]).toEqual([false, "DISK"]);
});

describe("a standby ends, and costs no memory,", () => {
  test.each<[string, (id: string) => unknown]>([
    ["when the policy no longer asks for it", (id) => node.update(id, { standbySeconds: 0 })],
    ["when the host is short of memory", () => node.world.outages.add("memory")],
    ["when the disk is full", () => node.world.outages.add("disk")],
    ["at a drain", () => node.call("drainNode")],
    ["when the node restarts", () => node.restart()],
    [
      "when its sandbox is killed",
      (id) => Object.assign(node.world.machines.get(id), { sandbox: undefined }),
    ],
  ])("%s", async (_, happen) => {
    const id = await inStandby();
    expect(isKept(id)).toBe(true);
    await happen(id);
    await node.pass(6000);
    node.world.outages.clear();
    expect([isKept(id), node.world.machines.get(id).needsRelease]).toEqual([false, false]);
    expect(await wake(id)).toBe("DISK");
  });

  test("when its memory is promised to another, the oldest first", async () => {
    const large = { resources: { memMib: 400n } };
    const ids = [await inStandby(large), await inStandby(large)];
    expect(ids.map(isKept)).toEqual([true, true]);
    await node.run(large);
    expect(ids.map(isKept)).toEqual([false, true]);
  });

  test("when another needs its address, and no other sleeper has one", async () => {
    const id = await inStandby();
    const sleeper = await node.run();
    await node.pause(sleeper);
    for (let count = 0; count < 10; count++) await node.run();
    expect(isKept(id)).toBe(true);
    await node.run();
    expect([isKept(id), node.read.instance(id).address]).toEqual([false, ""]);
  });
});

test("a standby that cannot be kept is reported, and costs no memory", async () => {
  const id = await node.run({}, AN_HOUR);
  await node.whileBroken(/^keep /, () => node.pause(id));
  const [event] = node.events(id, EventType.DEGRADATION);
  expect(event.message).toMatch(/^the standby was not kept/);
  expect([isKept(id), await wake(id)]).toEqual([false, "DISK"]);
});

test("a start does not run the standby that a failed resume has left", async () => {
  const id = await inStandby();
  await node.whileBroken(/^(wake|isUsed) /, () => node.resume(id).catch(() => {}));
  expect(node.world.machines.get(id).isInStandby).toBe(true);
  await node.done("deleteSnapshot", { snapshotId: node.read.instance(id).pauseSnapshotId });
  await node.done("startInstance", { instanceId: id });
  expect(node.world.trace.filter((line) => line.endsWith(`thaw ${id}`))).toEqual([]);
});

test("a drain's own pauses keep no sandbox", async () => {
  const id = await node.run({}, AN_HOUR);
  await node.call("drainNode");
  expect(node.world.trace.filter((line) => line.endsWith(`keep ${id}`))).toEqual([]);
});

test("deleting the pause ends its standby, and so does a rollback", async () => {
  const id = await inStandby();
  const rollback = await node.done("resumeInstance", rollingBack(await node.snapshot(id)));
  expect(rollback.wakeKind).toBe(WakeKind.DISK);
  const { snapshotId } = await node.pause(id);
  await node.done("deleteSnapshot", { snapshotId });
  expect([isKept(id), (await node.resume(id)).wakeKind]).toEqual([false, WakeKind.COLD_BOOT]);
});

test.each([
  ["is still ready after its standby", {}, true],
  ["must pass its ready command again after a hook", { postRestoreCmd: ["go-on"] }, false],
])("a workload %s", async (_, hooks, isReady) => {
  const id = await node.run({ process: { readyCmd: ["ready"] }, hooks }, AN_HOUR);
  await node.until(() => node.get(id).ready);
  await node.pause(id);
  node.world.readyRate = 0;
  expect([await wake(id), node.get(id).ready]).toEqual(["STANDBY", isReady]);
  await node.until(() => !node.get(id).ready);
});

test("the address of a pause that is still being tidied up is waited for", async () => {
  const ids = [];
  for (let count = 0; count < 11; count++) ids.push(await node.run());
  const instanceId = await node.create();
  const { engine } = node.parts;
  const pausing = node
    .send("pauseInstance", { instanceId: ids[0] })
    .then((it) => engine.untilDone(it));
  const start = await node.wait(pausing.then(() => node.send("startInstance", { instanceId })));
  expect((await node.ended(start)).error).toBeUndefined();
});
