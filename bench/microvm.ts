// Measures microVMs beside QEMU driven by hand. Each heap is filled once, and then dirtied anew.
import { join } from "node:path";
import { required } from "../src/core/required.js";
import { ImageStore } from "../src/images/image-store.js";
import { vmMemoryMib } from "../src/runtimes/limits.js";
import { PACKED_IMAGE } from "../src/runtimes/microvm/machines.js";
import { nodeImage } from "../test/support/images.js";
import { startNode } from "../test/support/node.js";
import { ask } from "../test/support/workload.js";
import { QemuByHand } from "./qemu-by-hand.js";
import { Samples } from "./samples.js";
import { ThroughNode } from "./subject.js";

const HEAPS_MIB = [16, 1024];
const RESUME = "Resume to first reply";

export async function measureMicrovm(rounds: number): Promise<string> {
  const node = await startNode({ runtimes: ["microvm"], triesKvm: true });
  const entries: { side: string; heapMib: number; subject: ThroughNode | QemuByHand }[] = [];
  try {
    const [runtime] = (await node.api.getNodeInfo({})).runtimes;
    const image = await nodeImage();
    const digest = (await node.pull(image))?.digest ?? "";
    for (const heapMib of HEAPS_MIB) {
      const ours = await ThroughNode.create(node, image, heapMib);
      const resources = required((await node.get(ours.id)).resources, "an instance's resources");
      const byHand = await QemuByHand.create(join(node.dir, `by-hand-${heapMib}`), {
        heapMib,
        accelerator: runtime?.capabilities?.hardwareIsolation ? "kvm" : "tcg",
        image: new ImageStore(join(node.dataDir, "images")).packedPath(digest, PACKED_IMAGE),
        ramMib: vmMemoryMib(resources),
        cpus: resources.vcpu,
      });
      entries.push({ side: "Barista", heapMib, subject: ours });
      entries.push({ side: "by hand", heapMib, subject: byHand });
    }
    const secrets: string[] = [];
    for (const { subject } of entries) secrets.push(await subject.start());

    const samples = new Samples();
    // The first round warms what a long-lived node has warm already.
    for (let round = 0; round <= rounds; round++) {
      for (const [at, { side, heapMib, subject }] of entries.entries()) {
        const time = <T>(what: string, work: () => Promise<T>) =>
          round > 0 ? samples.time(`${what}, ${heapMib} MiB`, side, work) : work();
        await ask(subject.address, "dirty");
        await time("Durable pause", () => subject.pause());
        await subject.settle();
        const secret = await time(RESUME, () => subject.resume());
        if (secret !== secrets[at]) throw new Error(`${side} lost the workload's memory.`);
        await subject.settle();
      }
    }
    const growth = (side: string) => {
      const [small = 0, large = 0] = HEAPS_MIB.map((mib) =>
        samples.median(`${RESUME}, ${mib} MiB`, side),
      );
      return `${side} ${(large / small).toFixed(2)}`;
    };
    return [
      runtime?.healthDetail,
      samples.table("Barista", "by hand"),
      `Resume with 1024 MiB over resume with 16 MiB: ${growth("Barista")}, ${growth("by hand")}`,
    ].join("\n\n");
  } finally {
    for (const { subject } of entries) await subject.close();
    await node.close();
  }
}
