// Damage that leaves a file's length and time alone.
import { renameSync, statSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, test } from "vitest";
import { EventType, InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { diskFilesOf, folderOf } from "../support/disks.js";
import { eventually } from "../support/driver.js";
import { runtimesThat } from "../support/matrix.js";
import { flipMemory, hasChecksums, memoryOf } from "../support/rot.js";
import { onEachRuntime } from "../support/runtimes.js";
import { livesOf, runSession } from "../support/session.js";

const WITH_MEMORY = { requireMemory: true };
const DAMAGED = /is damaged: \S+ does not match its checksum/;

onEachRuntime(({ node, runtime }) => {
  let id: string;
  let lives: string[];
  beforeAll(async () => {
    id = await runSession(node);
    lives = await livesOf(node, id);
  });

  /** A second call mends what the first did. */
  async function flipWhileDown(snapshotId: string) {
    await node.kill();
    await flipMemory(node, snapshotId);
    await node.launch();
  }

  async function expectResumes() {
    await node.resume(id, WITH_MEMORY);
    expect(await livesOf(node, id)).toEqual(lives);
  }

  test("a paused image that has rotted is reported unasked, and does not run", async () => {
    const { snapshotId } = await node.pause(id);
    await flipWhileDown(snapshotId);
    await node.events(id, (it) => it.type === EventType.DEGRADATION && DAMAGED.test(it.message));
    await expect(node.resume(id, WITH_MEMORY)).rejects.toThrow(DAMAGED);
    expect((await node.get(id)).state).toBe(InstanceState.PAUSED);
    await flipMemory(node, snapshotId);
    await expectResumes();
  });

  test("a snapshot that has rotted is neither forked nor rolled back to", async () => {
    const snapshotId = await node.snapshot(id);
    await node.pause(id);
    await flipWhileDown(snapshotId);
    await expect(node.fork(snapshotId, WITH_MEMORY)).rejects.toThrow(DAMAGED);
    await expect(node.resumeSnapshot(snapshotId, WITH_MEMORY)).rejects.toThrow(DAMAGED);
    await expectResumes();
    await node.deleteSnapshot(snapshotId);
  });

  if (runtime !== "microvm") return;

  test("a resume, or a crash, that comes before a pause's checksum costs nothing", async () => {
    for (let cycle = 0; cycle < 3; cycle++) {
      await node.pause(id);
      await node.resume(id, WITH_MEMORY);
    }
    const { snapshotId } = await node.pause(id);
    await node.restart("SIGKILL");
    await eventually(() => hasChecksums(node, snapshotId));
    await expectResumes();
  });

  test("memory that a failed resume may have changed gets a new checksum", async () => {
    const { snapshotId } = await node.pause(id);
    await eventually(() => hasChecksums(node, snapshotId));
    const folder = memoryOf(node, snapshotId);
    const manifestIno = () => statSync(join(folder, "manifest.json")).ino;
    const ino = manifestIno();
    const disk = join(folderOf(node, id), diskFilesOf(node, id).at(-1) ?? "");
    renameSync(disk, `${disk}.away`);
    await expect(node.resume(id)).rejects.toThrow(/The memory is kept, so try again/);
    renameSync(`${disk}.away`, disk);
    await eventually(async () => manifestIno() !== ino && (await hasChecksums(node, snapshotId)));
    await node.restart();
    await expectResumes();
  });
}, runtimesThat("nodeNetwork"));
