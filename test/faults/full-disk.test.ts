import { readdirSync, statfsSync, statSync, truncateSync } from "node:fs";
import { join } from "node:path";
import { Code } from "@connectrpc/connect";
import { afterAll, afterEach, beforeEach, expect, test } from "vitest";
import { ErrorReason, InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { DataDisk } from "../support/data-disk.js";
import { eventually, key, refusal } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { livesOf, NOTING_HOOKS, runSession } from "../support/session.js";

const disk = await DataDisk.make();
afterAll(() => disk.close());
const node = await nodeForFile({ dataDir: join(disk.path, "data") });
const reserve = join(node.dataDir, "reserve");
const MIB = 1 << 20;

let id: string;
let lives: string[];

beforeEach(async () => {
  id = await runSession(node, { hooks: NOTING_HOOKS });
  lives = await livesOf(node, id);
  await node.sh(id, "head -c 40000000 /dev/urandom >/tmp/heap");
  await eventually(() => statSync(reserve).size > 128 * MIB);
});

afterEach(async () => {
  disk.empty();
  await node.destroyAll();
});

/** Fills the disk while the node cannot react, and takes its reserve too. */
async function fillBehindItsBack(leftBytes: number) {
  await node.kill();
  truncateSync(reserve, 0);
  await disk.fill(leftBytes);
  await node.launch();
}

async function expectUnharmed() {
  disk.empty();
  expect((await node.get(id)).state).toBe(InstanceState.RUNNING);
  expect(await node.snapshots(id)).toEqual([]);
  expect(await livesOf(node, id)).toEqual(lives);
  await node.pause(id);
  await node.resume(id, { requireMemory: true });
  expect(await livesOf(node, id)).toEqual(lives);
}

const FULL = { reason: ErrorReason.RESOURCES_EXHAUSTED, message: expect.stringMatching(/Free/) };

test("a pause on a full disk is written to the reserve", async () => {
  await disk.fill(17 * MIB);
  expect((await node.pause(id, { requireMemory: true })).degraded).toBe("");
  disk.empty();
  await node.resume(id, { requireMemory: true });
  expect(await livesOf(node, id)).toEqual(lives);
});

test("a pause that fills the disk fails, and the instance runs on", async () => {
  await fillBehindItsBack(20 * MIB);
  const pause = await node.settle(node.api.pauseInstance({ instanceId: id, ...key() }));
  expect(pause.error).toMatchObject(FULL);
  expect(readdirSync(join(node.dataDir, "snapshots"))).toEqual([]);
  expect(await node.sh(id, "cat /hooks")).toBe("pre pause\npost failed-pause");
  await expectUnharmed();
});

test("a checkpoint that would fill the disk fails, and the instance runs on", async () => {
  await disk.fill(70 * MIB);
  const checkpoint = await node.settle(node.api.checkpointInstance({ instanceId: id, ...key() }));
  expect(checkpoint.error).toMatchObject(FULL);
  expect(await node.sh(id, "cat /hooks")).toBe("pre checkpoint\npost failed-checkpoint");
  await expectUnharmed();
});

test("a request that the journal has no room for is refused, and changes nothing", async () => {
  await node.pause(id);
  await fillBehindItsBack(MIB);
  await disk.fill();
  let ttlSeconds = 1000n;
  const refused = await refusal(
    (async () => {
      for (; ttlSeconds < 5000n; ttlSeconds++) await node.update(id, { ttlSeconds });
    })(),
  );
  expect(refused).toMatchObject({ code: Code.ResourceExhausted, reason: "RESOURCES_EXHAUSTED" });
  expect(refused.message).toMatch(/journal could not be written.*Free some space/);
  expect((await node.get(id)).policy?.ttlSeconds).not.toBe(ttlSeconds);
  expect((await refusal(node.destroy(id))).reason).toBe("RESOURCES_EXHAUSTED");

  disk.empty();
  await node.resume(id, { requireMemory: true });
  expect(await livesOf(node, id)).toEqual(lives);
});

test("a disk that keeps filling gets the running instances paused into the reserve", async () => {
  await disk.fill(MIB);
  // The node first gives up some of its reserve, which is enough if the filling has ended.
  await eventually(() => statfsSync(disk.path).bavail * 4096 > 60 * MIB);
  expect((await node.get(id)).state).toBe(InstanceState.RUNNING);

  await disk.fill(8 * MIB);
  await node.untilState(id, InstanceState.PAUSED);
  const events = await node.events(id, ({ state }) => state === InstanceState.PAUSED);
  expect(events.map(({ message }) => message).join()).toContain("the node's disk is full");
  expect((await refusal(node.resume(id))).reason).toBe("RESOURCES_EXHAUSTED");

  disk.empty();
  await node.resume(id, { requireMemory: true });
  expect(await livesOf(node, id)).toEqual(lives);
});
