import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { sizeOf } from "../src/host/space.js";
import type { TestNode } from "../test/support/node.js";
import { serverProcess } from "../test/support/workload.js";
import type { Rig } from "./rig.js";
import { BASELINE, OURS } from "./samples.js";
import { firstReply, SETTLE_MS } from "./subject.js";

const FILES_MIB = 2048;
const FILE_MIB = 64;
const WITH_FILES = `with ${FILES_MIB / 1024} GiB of unchanged files`;

/** Forks and checkpoints of an instance with many files that do not change, beside one with none. */
export async function measureClones({ node, image, samples, rounds }: Rig) {
  const target = { times: 1.3 };
  const freezeRow = samples.aim(`A checkpoint's freeze, ${WITH_FILES} and none`, target);
  const forkRow = samples.aim(`Fork of a running instance, ${WITH_FILES} and none`, target);
  const snapshotRow = samples.aim(`Fork of a snapshot, ${WITH_FILES} and none`, target);
  const diskRow = samples.aim(
    `Disks ${WITH_FILES}, with a checkpoint and two forks, and before, MiB`,
    { times: 1.05 },
  );

  const withFiles = await runServer(node, image);
  await writeFiles(node, withFiles);
  const beforeMib = await disksMib(node, [withFiles]);
  const sources = [
    { side: OURS, id: withFiles },
    { side: BASELINE, id: await runServer(node, image) },
  ];

  for (let round = 0; round < rounds; round++) {
    for (const { side, id } of round % 2 ? sources.toReversed() : sources) {
      const fork = (row: string, snapshotId: string, sourceInstanceId = "") =>
        samples.time(row, side, async () => {
          const { instanceId } = await node.fork(snapshotId, {
            sourceInstanceId,
            requireMemory: true,
          });
          await firstReply((await node.get(instanceId)).network?.address ?? "");
          return instanceId;
        });
      await setTimeout(SETTLE_MS);
      const { snapshotId, frozenMs } = await node.checkpoint(id);
      samples.add(freezeRow, side, frozenMs);
      const forks = [await fork(snapshotRow, snapshotId), await fork(forkRow, "", id)];
      if (side === OURS) {
        samples.add(diskRow, OURS, await disksMib(node, [id, ...forks], snapshotId));
        samples.add(diskRow, BASELINE, beforeMib);
      }
      for (const instanceId of forks) await node.destroy(instanceId);
      await node.deleteSnapshot(snapshotId);
    }
  }
  for (const { id } of sources) await node.destroy(id);
  return undefined;
}

async function runServer(node: TestNode, image: string): Promise<string> {
  const resources = { memMib: 528n, diskMib: BigInt(2 * FILES_MIB) };
  const id = await node.create(image, { process: serverProcess({ HEAP_MIB: "16" }), resources });
  await node.start(id);
  await firstReply((await node.get(id)).network?.address ?? "");
  return id;
}

async function writeFiles(node: TestNode, id: string): Promise<void> {
  const script = `const data = require("crypto").randomBytes(${FILE_MIB} << 20);
    for (let n = 0; n < ${FILES_MIB / FILE_MIB}; n++) require("fs").writeFileSync("/file-" + n, data, { flush: true })`;
  const { code, stderr } = await node.exec(id, ["node", "-e", script]);
  if (code !== 0) throw new Error(`The files were not written: ${stderr}`);
}

async function disksMib({ dataDir }: TestNode, instanceIds: string[], ...snapshotIds: string[]) {
  const { allocatedBytes } = await sizeOf(
    ...instanceIds.map((id) => join(dataDir, "instances", id)),
    ...snapshotIds.map((id) => join(dataDir, "snapshots", id, "disk")),
  );
  return Number(allocatedBytes) / 2 ** 20;
}
