import { spawnSync } from "node:child_process";
import { existsSync, readdirSync, statfsSync, statSync, truncateSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { Code } from "@connectrpc/connect";
import { afterAll, afterEach, beforeEach, expect, test } from "vitest";
import { WAITING_FILE } from "../../src/disks/control-files.js";
import { ErrorReason, InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { writeClaimed } from "../../src/host/claimed-file.js";
import { kill } from "../../src/host/processes.js";
import { sizeOf } from "../../src/host/space.js";
import { megabytes, writeSummed } from "../support/bulk.js";
import { DataDisk } from "../support/data-disk.js";
import { eventually, key, refusal } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { expectAllWritten, startWriting, untilUsedUp } from "../support/full-host.js";
import { diskServersOf, heldFor, runDirOf } from "../support/host.js";
import { livesOf, NOTING_HOOKS, runSession } from "../support/session.js";

const disk = await DataDisk.make();
afterAll(() => disk.close());
const node = await nodeForFile({ dataDir: join(disk.path, "data") });
const reserve = join(node.dataDir, "reserve");
const MIB = 1 << 20;
const SPEC = { hooks: NOTING_HOOKS, resources: { memMib: 128n, diskMib: 512n } };

let id: string;
let lives: string[];

beforeEach(async () => {
  id = await runSession(node, SPEC);
  lives = await livesOf(node, id);
  await node.sh(id, `${megabytes(40)} >/dev/shm/heap`);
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

const takenBy = (instanceId: string) =>
  statSync(join(node.dataDir, "instances", instanceId, "disk.img")).blocks * 512;

const FULL = { reason: ErrorReason.RESOURCES_EXHAUSTED, message: expect.stringMatching(/Free/) };

test("an instance has its share of the reserve by the time that it runs", async () => {
  const snapshot = await node.snapshot(id);
  const reservedBy = async (waking: () => Promise<unknown>) => {
    await eventually(() => statSync(reserve).size === 0);
    await waking();
    return statSync(reserve).size;
  };
  await node.pause(id);
  expect(await reservedBy(() => node.resume(id))).toBeGreaterThan(128 * MIB);
  await node.stop(id, 0);
  expect(await reservedBy(() => node.start(id))).toBeGreaterThan(128 * MIB);
  await node.stop(id, 0);
  expect(await reservedBy(() => node.fork(snapshot))).toBeGreaterThan(128 * MIB);
});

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

test("a pause that waits for the guest's disk does not keep the node from ending", async () => {
  await node.sh(id, "echo kept >/work");
  const servers = diskServersOf(id);
  const snapshots = join(node.dataDir, "snapshots");
  const pagesOf = (name: string) =>
    statSync(join(snapshots, name, "memory", "pages.img"), { throwIfNoEntry: false })?.size;
  await node.api.pauseInstance({ instanceId: id, ...key() });
  // runsc syncs the open files before it writes the pages, and the node syncs the rest afterwards.
  while (!(existsSync(snapshots) && readdirSync(snapshots).some(pagesOf))) await setTimeout(1);
  // To the kernel, a server that stands still is one that finds no room.
  // If the pause has ended already, so has the server.
  const signal = (name: string) => spawnSync("sh", ["-c", `kill -s ${name} ${servers.join(" ")}`]);
  signal("STOP");
  try {
    await setTimeout(2000);
    void node.kill("SIGKILL");
    await eventually(() => !node.isUp);
  } finally {
    signal("CONT");
    await node.restart("SIGKILL");
  }
  const { state } = await node.until(id, (it) => it.state !== InstanceState.PAUSING);
  if (state === InstanceState.PAUSED) await node.resume(id, { requireMemory: true });
  expect(await livesOf(node, id)).toEqual(lives);
  expect(await node.sh(id, "cat /work")).toBe("kept");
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

test("a guest that writes 100 files while the host is full loses none, is paused, and is resumed", async () => {
  await disk.fill(40 * MIB);
  await startWriting(node, id, 100);
  await node.events(id, ({ message }) => /disk is full/.test(message));
  await node.until(id, ({ state }) => state !== InstanceState.PAUSING);
  expect((await node.get(id)).state).toBe(InstanceState.PAUSED);
  disk.empty();
  await node.untilState(id, InstanceState.RUNNING);
  await expectAllWritten(node, id, 100, lives);
});

test("while no node runs, a guest waits for room on the host, and goes on by itself", async () => {
  await startWriting(node, id, 100);
  await node.kill("SIGKILL");
  await disk.fill(40 * MIB);
  await untilUsedUp(disk);
  disk.empty();
  await eventually(() => takenBy(id) > 200 * MIB).finally(() => node.launch());
  await expectAllWritten(node, id, 100, lives);
});

test("a guest that waits for room with no reserve left is reported, and can be destroyed", async () => {
  await startWriting(node, id, 100);
  await node.kill("SIGKILL");
  truncateSync(reserve, 0);
  await disk.fill(20 * MIB);
  await untilUsedUp(disk);
  await node.launch();
  await node.events(id, ({ message }) => /writes wait until there is room/.test(message));
  await node.destroy(id);
  expect(heldFor(id)).toEqual([]);
});

test("a guest that waits for room can be stopped, and what it wrote is on its disk", async () => {
  await disk.fill(17 * MIB);
  const sum = await node.sh(id, writeSummed("/work", 30));
  await node.stop(id);
  disk.empty();
  await node.start(id);
  expect(await node.sh(id, "md5sum </work")).toBe(sum);
});

test("a disk takes only what the guest's files do, and gives back what is deleted", async () => {
  expect(takenBy(id)).toBeLessThan(8 * MIB);
  await node.sh(id, `${megabytes(30)} >/work; sync`);
  await node.pause(id);
  expect(takenBy(id)).toBeGreaterThan(28 * MIB);
  await node.resume(id);
  await node.sh(id, "rm /work; sync");
  await eventually(() => takenBy(id) < 8 * MIB);
});

test("an instance whose disk server is killed is stopped, with all that it had synced", async () => {
  await node.sh(id, "echo kept >/work; sync /work");
  expect(diskServersOf(id).map(kill)).toHaveLength(1);
  await node.untilState(id, InstanceState.STOPPED);
  expect(heldFor(id)).toEqual([]);
  await node.start(id);
  expect(await node.sh(id, "cat /work")).toBe("kept");
});

test("guests and compaction leave alone the room that the node has claimed", async () => {
  await node.snapshot(id);
  const claimed = join(node.dataDir, "claimed");
  writeClaimed(claimed, 4000 * MIB);
  const writing = node.sh(id, "echo kept >/work; sync; cat /work");
  try {
    await eventually(() => existsSync(join(runDirOf(id), WAITING_FILE)));
    expect((await node.gc()).degraded).toContain("The disk is full");
  } finally {
    writeClaimed(claimed, 0);
  }
  expect(await writing).toBe("kept");
});

test("checkpoints that fit only one at a time do not overfill the disk, and pause nobody", async () => {
  const others = [id, await runSession(node, SPEC), await runSession(node, SPEC)];
  for (const other of others) await node.sh(other, `${megabytes(60)} >/dev/shm/heap`);
  await eventually(() => statSync(reserve).size === (3 * 452 + 96) * MIB);
  const { snapshotId } = await node.checkpoint(others[1]);
  const { allocatedBytes } = await sizeOf(join(node.dataDir, "snapshots", snapshotId, "memory"));
  await node.deleteSnapshot(snapshotId);
  await disk.fill(100 * MIB + Number(allocatedBytes) * 1.5);

  let leastBytes = Number.POSITIVE_INFINITY;
  const look = () => (leastBytes = Math.min(leastBytes, statfsSync(disk.path).bavail * 4096));
  const timer = setInterval(look, 2);
  const checkpoints = await Promise.all(
    others.map((instanceId) => node.settle(node.api.checkpointInstance({ instanceId, ...key() }))),
  ).finally(() => clearInterval(timer));

  const failures = checkpoints.flatMap(({ error }) => error?.message ?? []);
  expect(failures).toEqual(
    Array(2).fill(expect.stringContaining("short of room for the snapshot")),
  );
  expect(leastBytes).toBeGreaterThan(60 * MIB);
  for (const other of others) expect((await node.get(other)).state).toBe(InstanceState.RUNNING);
});
