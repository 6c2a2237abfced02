import { existsSync, rmSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { kill } from "../../src/host/processes.js";
import { writeSummed } from "../support/bulk.js";
import { DataDisk } from "../support/data-disk.js";
import { eventually } from "../support/driver.js";
import { nodeForTest } from "../support/fixtures.js";
import { pidsOf, runDirOf } from "../support/host.js";
import { runtimesThat } from "../support/matrix.js";
import type { TestNode } from "../support/node.js";
import { livesOf, runSession } from "../support/session.js";

const LOCAL = runtimesThat("nodeNetwork");

async function nodeOnOwnDisk(runtime: string) {
  const disk = await DataDisk.make();
  onTestFinished(() => disk.close());
  return {
    disk,
    node: await nodeForTest({ dataDir: join(disk.path, "data"), runtimes: [runtime] }),
  };
}

/** Leaves what a power cut would: the blocks that were on the device, no process, and nothing in /run. */
async function cutPower(node: TestNode, disk: DataDisk, instanceIds: string[]) {
  await node.kill("SIGKILL");
  const unsynced = join(disk.path, "unsynced");
  disk.cutOffAfterWriting(unsynced);
  for (const id of instanceIds) {
    await eventually(() => pidsOf(id).map(kill).length === 0);
    rmSync(runDirOf(id), { recursive: true, force: true });
  }
  await disk.replaceWith(await disk.copyBlocks());
  expect(existsSync(unsynced)).toBe(false);
  await node.launch();
}

test.each(LOCAL)(
  "on %s, after a power cut straight after DONE, a paused instance resumes whole",
  async (runtime) => {
    const { disk, node } = await nodeOnOwnDisk(runtime);
    const [paused, running] = [await runSession(node), await runSession(node)];
    const lives = await livesOf(node, paused);
    await node.sh(running, "echo kept >/work; sync");
    const written = await node.sh(paused, writeSummed("/work", 8));

    await node.pause(paused);
    await cutPower(node, disk, [paused, running]);

    expect((await node.resume(paused, { requireMemory: true })).degraded).toBe("");
    expect(await livesOf(node, paused)).toEqual(lives);
    expect(await node.sh(paused, "md5sum </work")).toBe(written);

    // What ran is STOPPED by the time that the node listens, with its disk and a reason.
    expect(await node.get(running)).toMatchObject({
      state: InstanceState.STOPPED,
      stopReason: { requested: false, detail: expect.stringContaining("the host restarted") },
    });
    await node.start(running);
    expect(await node.sh(running, "cat /work")).toBe("kept");
  },
);

test.each(LOCAL)(
  "on %s, after a power cut straight after DONE, a checkpoint resumes whole",
  async (runtime) => {
    const { disk, node } = await nodeOnOwnDisk(runtime);
    const id = await runSession(node);
    const lives = await livesOf(node, id);
    const written = await node.sh(id, writeSummed("/work", 8));

    const { snapshotId } = await node.checkpoint(id);
    await cutPower(node, disk, [id]);

    expect((await node.resumeSnapshot(snapshotId, { requireMemory: true })).degraded).toBe("");
    expect(await livesOf(node, id)).toEqual(lives);
    expect(await node.sh(id, "md5sum </work")).toBe(written);
  },
);

test("after a power cut, what was compacted is whole, and what was expanded is not believed", async () => {
  const { disk, node } = await nodeOnOwnDisk("runsc");
  const id = await runSession(node);
  const lives = await livesOf(node, id);
  const snapshotId = await node.snapshot(id);
  await node.gc();
  const fork = (await node.fork(snapshotId)).instanceId;
  await cutPower(node, disk, [id, fork]);
  const again = await node.fork(snapshotId, { requireMemory: true });
  expect(await livesOf(node, again.instanceId)).toEqual(lives);

  await node.pause(again.instanceId);
  await node.gc();
  await cutPower(node, disk, []);
  await node.resume(again.instanceId, { requireMemory: true });
  expect(await livesOf(node, again.instanceId)).toEqual(lives);
});
