import { readdirSync, renameSync, statSync, truncateSync } from "node:fs";
import { basename, join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { sharedLayers } from "../../src/disks/shared-layers.js";
import { EventType, InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { isPackName } from "../../src/snapshots/pages/pack-folder.js";
import { megabytes } from "../support/bulk.js";
import { DataDisk } from "../support/data-disk.js";
import { eventually, key } from "../support/driver.js";
import { nodeForTest } from "../support/fixtures.js";
import type { TestNode } from "../support/node.js";
import { flip } from "../support/rot.js";
import { livesOf, runSession } from "../support/session.js";

const packsOf = (node: TestNode) => readdirSync(join(node.dataDir, "pages")).filter(isPackName);
const storedBytes = async (node: TestNode) =>
  Number((await node.api.getDiskUsage({})).pages?.allocatedBytes);

test("an unused snapshot is compacted unasked, and its pages go once it has", async () => {
  const node = await nodeForTest({ args: ["--compact-after", "1s"] });
  const id = await runSession(node);
  const lives = await livesOf(node, id);
  await node.pause(id);
  await eventually(async () => (await node.snapshots(id))[0].compacted);
  expect(packsOf(node)).not.toEqual([]);

  await node.restart("SIGKILL");
  expect((await node.resume(id, { requireMemory: true })).degraded).toBe("");
  expect(await livesOf(node, id)).toEqual(lives);
  await eventually(() => packsOf(node).length === 0);
});

test("checkpoints, also of different instances, share their memory and their disks", async () => {
  const node = await nodeForTest();
  const id = await runSession(node);
  await node.sh(id, `${megabytes(20)} >/large; ${megabytes(20)} >/tmp/large`);
  const snapshotId = await node.snapshot(id);
  const sums = await node.sh(id, "md5sum /large /tmp/large");
  const laterId = await node.snapshot(id);
  // The layers of a disk are compacted once no instance has them.
  await node.destroy(id, { keepSnapshots: true });
  await node.gc();
  const first = await storedBytes(node);
  expect(first).toBeGreaterThan(40_000_000);
  expect(first).toBeLessThan(80_000_000);
  expect((await node.api.getDiskUsage({})).snapshots?.allocatedBytes).toBeLessThan(1 << 20);

  const forks = [await node.fork(snapshotId), await node.fork(laterId)].map((it) => it.instanceId);
  // The layer that both snapshots had was expanded once.
  const { repeatedBytes } = await sharedLayers(join(node.dataDir, "instances"));
  expect(repeatedBytes).toBeGreaterThan(20_000_000);
  for (const fork of forks) {
    expect(await node.sh(fork, "md5sum /large /tmp/large")).toBe(sums);
    await node.checkpoint(fork);
    await node.destroy(fork, { keepSnapshots: true });
  }
  expect((await node.gc()).removed?.snapshotBytes).toBeGreaterThan(80_000_000);
  expect(await storedBytes(node)).toBeLessThan(first + 10_000_000);
});

test("resumes that race a compaction all keep their memory", async () => {
  const node = await nodeForTest();
  const id = await runSession(node);
  const lives = await livesOf(node, id);
  for (const delayMs of [0, 60, 150, 300, 600]) {
    await node.pause(id);
    const collecting = node.gc();
    await new Promise((resolve) => setTimeout(resolve, delayMs));
    await node.resume(id, { requireMemory: true });
    expect((await collecting).degraded).toBe("");
  }
  expect(await livesOf(node, id)).toEqual(lives);
});

test("memory whose pages are damaged is refused by name, and the disk is kept", async () => {
  const node = await nodeForTest();
  const id = await runSession(node);
  const [life] = await livesOf(node, id);
  await node.pause(id);
  await node.gc();
  for (const pack of packsOf(node)) truncateSync(join(node.dataDir, "pages", pack), 1000);

  await expect(node.resume(id, { requireMemory: true })).rejects.toThrow(/damaged: the pack/);
  expect((await node.resume(id)).degraded).toMatch(/^SNAPSHOT_INVALIDATED: .* It is kept in/);
  expect(await livesOf(node, id)).toEqual([life, expect.any(String)]);
});

test("a flipped bit in every pack is repaired and reported, by gc and by a resume", async () => {
  const node = await nodeForTest();
  const id = await runSession(node);
  const lives = await livesOf(node, id);
  await node.pause(id);
  await node.gc();
  const packs = packsOf(node).map((name) => join(node.dataDir, "pages", name));
  const repairs = packs.map((path) => `${basename(path)} was damaged, and has been repaired`);

  await flip(packs[0], statSync(packs[0]).size >> 1);
  expect((await node.gc()).degraded).toBe(`in the page store, the pack ${repairs[0]}`);
  expect((await node.gc()).degraded).toBe("");

  for (const path of packs) await flip(path, statSync(path).size >> 1);
  expect((await node.resume(id, { requireMemory: true })).degraded).toBe("");
  expect(await livesOf(node, id)).toEqual(lives);
  const unseen = new Set(repairs.map((repair) => `in the page store, the pack ${repair}`));
  await node.events("", ({ type, opId, message }) => {
    if (type === EventType.DEGRADATION && !opId) unseen.delete(message);
    return unseen.size === 0;
  });
});

test("pages are kept while their snapshot's folder is away, so that it can be put back", async () => {
  const node = await nodeForTest();
  const id = await runSession(node);
  const lives = await livesOf(node, id);
  const folder = join(node.dataDir, "snapshots", (await node.pause(id)).snapshotId);
  await node.gc();
  renameSync(folder, join(node.dir, "away"));
  expect((await node.gc()).degraded).toMatch(/are missing\. Put them back, or delete it/);

  renameSync(join(node.dir, "away"), folder);
  await node.resume(id, { requireMemory: true });
  expect(await livesOf(node, id)).toEqual(lives);
});

test("on a disk that is nearly full, a compaction says so and loses nothing", async () => {
  const disk = await DataDisk.make();
  onTestFinished(() => disk.close());
  const node = await nodeForTest({ dataDir: join(disk.path, "data") });
  const id = await runSession(node);
  const lives = await livesOf(node, id);
  await node.pause(id);
  await eventually(async () => (await node.api.getDiskUsage({})).reservedBytes === 0n);
  await disk.fill(32 << 20);
  expect((await node.gc()).degraded).toMatch(/was not compacted: The disk is full/);

  disk.empty();
  await node.gc();
  await disk.fill(32 << 20);
  const target = { case: "instanceId", value: id } as const;
  await expect(node.done(node.api.resumeInstance({ target, ...key() }))).rejects.toThrow(
    /Free some/,
  );
  expect((await node.get(id)).state).toBe(InstanceState.PAUSED);
  disk.empty();
  await node.resume(id, { requireMemory: true });
  expect(await livesOf(node, id)).toEqual(lives);
});
