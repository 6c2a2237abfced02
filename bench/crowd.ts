import { setTimeout } from "node:timers/promises";
import pLimit from "p-limit";
import type { Rig } from "./rig.js";
import { BASELINE, OURS } from "./samples.js";
import { SETTLE_MS, ThroughNode } from "./subject.js";

const COUNT = 40;

/** The time until all of forty paused instances have replied. One that fails ends the benchmark. */
export async function measureCrowd({ node, image, samples, rounds }: Rig) {
  const fewAtOnce = pLimit(4);
  const crowd = await Promise.all(
    Array.from({ length: COUNT }, () =>
      fewAtOnce(async () => {
        const subject = await ThroughNode.create(node, image, 16);
        return { subject, secret: await subject.start() };
      }),
    ),
  );
  const row = samples.aim(`${COUNT} resumes at once, 16 MiB`, { times: 0.8 });
  for (let round = 0; round < Math.min(rounds, 3); round++) {
    for (const side of [OURS, BASELINE]) {
      await Promise.all(crowd.map(({ subject }) => fewAtOnce(() => subject.pause())));
      await setTimeout(SETTLE_MS);
      const atOnce = pLimit(side === OURS ? COUNT : 1);
      const wake = async ({ subject, secret }: (typeof crowd)[number]) => {
        if ((await subject.resume()) !== secret) throw new Error("An instance lost its memory.");
      };
      await samples.time(row, side, () => Promise.all(crowd.map((each) => atOnce(wake, each))));
    }
  }
  return undefined;
}
