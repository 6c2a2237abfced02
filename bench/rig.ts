import { join } from "node:path";
import { required } from "../src/core/required.js";
import { ImageStore } from "../src/images/image-store.js";
import type { RunscBinary } from "../src/runtimes/runsc/binary.js";
import { Barista } from "../src/sdk/index.js";
import { nodeImage } from "../test/support/images.js";
import { startNode, type TestNode } from "../test/support/node.js";
import type { Samples } from "./samples.js";
import { WITH_MILESTONES } from "./timeline.js";

export interface Settings {
  rounds: number;
  heapsMib: number[];
}

/** What each part of the benchmark on gVisor works with. */
export interface Rig extends Settings {
  node: TestNode;
  barista: Barista;
  runsc: RunscBinary;
  /** The test server's image, and where the node has unpacked it. */
  image: string;
  rootfs: string;
  samples: Samples;
}

/** A part adds its rows to the samples, and may return further text. */
export type Part = (rig: Rig) => Promise<string | undefined>;

export async function onNewNode(part: Part, given: Settings & Pick<Rig, "runsc" | "samples">) {
  const node = await startNode({
    env: { BARISTA_RUNSC: given.runsc.path },
    gateway: true,
    execArgv: WITH_MILESTONES,
  });
  const barista = new Barista({ node: node.socket });
  try {
    const image = await nodeImage();
    const { digest } = await barista.pull(image);
    const stored = await new ImageStore(join(node.dataDir, "images")).get(digest);
    const { rootfs } = required(stored, "the pulled image");
    return await part({ ...given, node, barista, image, rootfs });
  } finally {
    barista.close();
    await node.close();
  }
}
