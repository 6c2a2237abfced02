import { join } from "node:path";
import { sizeOf } from "../src/host/space.js";
import { ask } from "../test/support/workload.js";
import type { Rig } from "./rig.js";
import { BASELINE, OURS } from "./samples.js";
import { ThroughNode } from "./subject.js";

const HEAPS = [
  { kind: "random", env: {}, times: 1.3 },
  { kind: "mostly text", env: { HEAP_TEXT: "1" }, times: 0.75 },
];
const mib = (bytes = 0n) => Number(bytes) / 2 ** 20;

/** All that ten checkpoints take, disks and index included, beside the memory alone of one. */
export async function measureCheckpoints({ node, image, samples }: Rig) {
  for (const { kind, env, times } of HEAPS) {
    const row = samples.aim(`Ten checkpoints of 256 MiB, ${kind}, MiB`, { times });
    const subject = await ThroughNode.create(node, image, 256, env);
    await subject.start();
    for (let n = 0; n < 10; n++) {
      const { snapshotId } = await node.checkpoint(subject.id);
      const raw = await sizeOf(join(node.dataDir, "snapshots", snapshotId, "memory"));
      if (n === 0) samples.add(row, BASELINE, mib(raw.allocatedBytes));
      await ask(subject.address, "change?0.02");
    }
    await samples.time(`Compacting those ten, ${kind}`, OURS, () => node.gc());
    const { snapshots, pages } = await node.api.getDiskUsage({});
    samples.add(row, OURS, mib(snapshots?.allocatedBytes) + mib(pages?.allocatedBytes));
    await subject.close();
    await node.gc();
  }
  return undefined;
}
