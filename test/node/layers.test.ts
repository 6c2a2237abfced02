import { mkdtempSync, rmSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { readWholeChain } from "../../src/disks/chain.js";
import { SHORT_CHAIN } from "../../src/disks/merge-plan.js";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { kill } from "../../src/host/processes.js";
import { sizeOf } from "../../src/host/space.js";
import { Disk } from "../../src/runtimes/local/disk.js";
import { RunDir } from "../../src/runtimes/local/run-dir.js";
import { writeSummed } from "../support/bulk.js";
import { folderOf } from "../support/disks.js";
import { eventually } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { diskServersOf, runDirOf } from "../support/host.js";
import { runSession } from "../support/session.js";

const node = await nodeForFile();
const MB = 1_000_000;
const disksBytes = async () => Number((await node.api.getDiskUsage({})).disks?.allocatedBytes);

test("forks and snapshots share a disk's files, and the host gets them back when the last has let go", async () => {
  const parent = await runSession(node);
  const sum = await node.sh(parent, writeSummed("/large", 30));
  const snapshotId = await node.snapshot(parent);
  const child = (await node.fork(snapshotId)).instanceId;
  const { allocatedBytes } = await sizeOf(
    join(node.dataDir, "instances"),
    join(node.dataDir, "snapshots", snapshotId, "disk"),
  );
  expect(allocatedBytes).toBeLessThan(40 * MB);
  expect(await disksBytes()).toBeGreaterThan(30 * MB);
  expect(await disksBytes()).toBeLessThan(40 * MB);

  // To compact a layer that an instance keeps would store it twice.
  await node.gc();
  expect((await node.api.getDiskUsage({})).pages?.allocatedBytes).toBeLessThan(25 * MB);

  await node.sh(parent, "rm /large; sync");
  await node.stop(child, 0);
  await node.start(child);
  expect(await node.sh(child, "md5sum </large")).toBe(sum);
  await node.destroy(child);
  await node.deleteSnapshot(snapshotId);
  await eventually(async () => (await disksBytes()) < 10 * MB);
  await node.destroy(parent);
});

test("a guest that writes while its disk is sealed and merged loses nothing that it synced", async () => {
  const id = await runSession(node);
  const write = (n: number) =>
    node.sh(id, `seq ${n} 20000 >/file-${n}; sync; cat /file-* | md5sum`);
  // This is a checkpoint's part in the disk, without the time that memory takes.
  const disk = new Disk(folderOf(node, id), new RunDir(runDirOf(id)));
  async function seal() {
    const to = mkdtempSync(join(node.dir, "sealed-"));
    await disk.copyTo(to, new AbortController().signal);
    rmSync(to, { recursive: true });
  }
  const layerCount = () => readWholeChain(folderOf(node, id)).sealed.length;
  for (let n = 0; layerCount() <= SHORT_CHAIN; n++) await Promise.all([write(n), seal()]);
  await node.checkpoint(id);
  await eventually(() => layerCount() < SHORT_CHAIN);

  const sum = await write(1000);
  expect(diskServersOf(id).map(kill)).toHaveLength(1);
  await node.untilState(id, InstanceState.STOPPED);
  await node.start(id);
  expect(await node.sh(id, "cat /file-* | md5sum")).toBe(sum);
  await node.destroy(id);
});
