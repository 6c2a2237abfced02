// Measures the node beside runsc driven by hand: the same workload, in the same run, interleaved.
import { cpus, release } from "node:os";
import { parseArgs } from "node:util";
import { ImageStore } from "../src/images/image-store.js";
import { findRunsc } from "../src/runtimes/runsc/binary.js";
import { nodeImage } from "../test/support/images.js";
import { startNode } from "../test/support/node.js";
import { ByHand } from "./by-hand.js";
import { Samples } from "./samples.js";
import { measureStreams } from "./streams.js";
import { type Subject, ThroughNode } from "./subject.js";

const { values } = parseArgs({
  options: {
    heaps: { type: "string", default: "16,256" },
    rounds: { type: "string", default: "9" },
    "no-streams": { type: "boolean" },
  },
});
const runsc = await findRunsc();
console.log(`gVisor ${runsc.version}, Node.js ${process.version}, Linux ${release()}`);
console.log(
  `${cpus().length} x ${cpus()[0]?.model}; ${values.rounds} rounds; median (p95) in ms\n`,
);

const node = await startNode();
try {
  const image = await nodeImage();
  const pulled = await node.pull(image);
  const stored = await new ImageStore(`${node.dataDir}/images`).get(pulled?.digest ?? "");
  const samples = new Samples();
  for (const heapMib of values.heaps.split(",").map(Number)) {
    for (let round = 0; round < Number(values.rounds); round++) {
      await measure(samples, "Barista", await ThroughNode.create(node, image, heapMib), heapMib);
      const byHand = await ByHand.create(
        runsc,
        `${node.dir}/by-hand`,
        stored?.rootfs ?? "",
        heapMib,
      );
      await measure(samples, "by hand", byHand, heapMib);
    }
  }
  console.log(samples.table("Barista", "by hand"));
  if (!values["no-streams"]) console.log(`\n${await measureStreams(node)}`);
} finally {
  await node.close();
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
