// Measures the node beside runsc driven by hand: the same workload, in the same run, interleaved.
import { ImageStore } from "../src/images/image-store.js";
import { findRunsc } from "../src/runtimes/runsc/binary.js";
import { nodeImage } from "../test/support/images.js";
import type { TestNode } from "../test/support/node.js";
import { RunscByHand } from "./runsc-by-hand.js";
import { Samples } from "./samples.js";
import { type Subject, ThroughNode } from "./subject.js";

export async function measureRunsc(node: TestNode, heapsMib: number[], rounds: number) {
  const runsc = await findRunsc();
  const image = await nodeImage();
  const pulled = await node.pull(image);
  const stored = await new ImageStore(`${node.dataDir}/images`).get(pulled?.digest ?? "");
  const samples = new Samples();
  for (const heapMib of heapsMib) {
    for (let round = 0; round < rounds; round++) {
      await measure(samples, "Barista", await ThroughNode.create(node, image, heapMib), heapMib);
      const dir = `${node.dir}/by-hand`;
      const byHand = await RunscByHand.create(runsc, dir, stored?.rootfs ?? "", heapMib);
      await measure(samples, "by hand", byHand, heapMib);
    }
  }
  return `gVisor ${runsc.version}\n\n${samples.table("Barista", "by hand")}`;
}

async function measure(samples: Samples, side: string, subject: Subject, heapMib: number) {
  const time = <T>(what: string, work: () => Promise<T>) =>
    samples.time(`${what}, ${heapMib} MiB`, side, work);
  try {
    const before = await time("Start to first reply", () => subject.start());
    // The first cycle warms what a long-lived node has warm already.
    await subject.pause();
    await subject.settle();
    await subject.resume();
    await subject.settle();
    await time("Durable pause", () => subject.pause());
    await subject.settle();
    const after = await time("Resume to first reply", () => subject.resume());
    if (after !== before) throw new Error(`${side} lost the workload's memory.`);
  } finally {
    await subject.close();
  }
}
