// Wakes from standby at each size, beside a bare restore of the smallest.

import type { Rig } from "./rig.js";
import { RunscByHand } from "./runsc-by-hand.js";
import { BASELINE, OURS } from "./samples.js";
import { fetchMemory, type Subject, ThroughNode } from "./subject.js";
import { Timeline } from "./timeline.js";

const BASELINE_MIB = 16;

export async function measureStandby(rig: Rig): Promise<string> {
  const { node, image, samples } = rig;
  const timeline = new Timeline(node, "The workload's first reply");
  const byHand = await RunscByHand.create(
    rig.runsc,
    `${node.dir}/by-hand`,
    rig.rootfs,
    BASELINE_MIB,
  );
  const subjects: Subject[] = [byHand];
  try {
    await byHand.start();
    const sizes = [];
    for (const heapMib of rig.heapsMib) {
      const ours = await ThroughNode.create(node, image, heapMib);
      subjects.push(ours);
      await node.update(ours.id, { standbySeconds: 600 });
      const row = samples.aim(`Wake from standby, ${heapMib} MiB`, { times: 0.15 });
      sizes.push({ ours, row, secret: await ours.start() });
    }
    // The first round warms what a long-lived node has warm already.
    for (let round = -1; round < rig.rounds; round++) {
      await byHand.pause();
      await byHand.settle();
      await fetchMemory(2 * BASELINE_MIB + 256);
      const began = performance.now();
      await byHand.resume();
      const bareMs = performance.now() - began;

      for (const { ours, row, secret } of sizes) {
        await ours.pause();
        await ours.settle();
        if (!(await node.get(ours.id)).standbyUntil) throw new Error("The pause kept no standby.");
        const timed = () => samples.time(row, OURS, () => timeline.follow(() => ours.resume()));
        const found = await (round < 0 ? ours.resume() : timed());
        if (found !== secret) throw new Error("The instance lost its memory.");
        if (round >= 0) samples.add(row, BASELINE, bareMs);
        await ours.settle();
      }
    }
  } finally {
    await Promise.all(subjects.map((subject) => subject.close()));
  }
  return timeline.table("Wake from standby");
}
