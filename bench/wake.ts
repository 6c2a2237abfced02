// Pauses and resumes through a node and by hand: the same workload, in the same run, taking turns.
import { once } from "node:events";
import { connect } from "node:net";
import type { Rig } from "./rig.js";
import { RunscByHand } from "./runsc-by-hand.js";
import { BASELINE, OURS, type Samples, type Target } from "./samples.js";
import { evict, fetchMemory, type Subject, ThroughNode } from "./subject.js";
import { Timeline } from "./timeline.js";

const OPEN_CONNECTIONS = 5;
const USUAL_MIB = 256;
const RESUME_TARGETS: Record<number, Target> = { 16: { times: 1.5 }, [USUAL_MIB]: { times: 1.25 } };

export const resumeRow = (heapMib: number, cache: "warm" | "cold") =>
  `Resume, ${heapMib} MiB, ${cache} cache`;
export const pauseRow = (heapMib: number) => `Durable pause, ${heapMib} MiB`;

export async function measureWake(rig: Rig): Promise<string> {
  const { node, samples, image, rootfs } = rig;
  const timelines: string[] = [];
  for (const heapMib of rig.heapsMib) {
    const ours = await ThroughNode.create(node, image, heapMib);
    const byHand = await RunscByHand.create(rig.runsc, `${node.dir}/by-hand`, rootfs, heapMib);
    const resumes = new Timeline(node, "The reply to the client, and the workload's first reply");
    const pauses = new Timeline(node, "The reply to the client");
    samples.aim(resumeRow(heapMib, "warm"), RESUME_TARGETS[heapMib]);
    samples.aim(pauseRow(heapMib), heapMib === USUAL_MIB ? { times: 1.25 } : undefined);
    const fromStore = samples.aim(`Resume from the page store, ${heapMib} MiB`, { times: 3 });
    try {
      const cycles = [
        await Cycle.begin(ours, OURS, heapMib, { resumes, pauses }),
        await Cycle.begin(byHand, BASELINE, heapMib),
      ] as const;
      for (let round = 0; round < rig.rounds; round++) {
        const [rawMs] = [
          await cycles[0].run(samples, "warm"),
          await cycles[1].run(samples, "warm"),
        ];
        if (round % 2 === 0) for (const cycle of cycles) await cycle.run(samples, "cold");
        if (heapMib !== USUAL_MIB) continue;
        samples.add(fromStore, BASELINE, rawMs);
        await ours.pause();
        await node.gc();
        await ours.settle();
        await cycles[0].prepare();
        await samples.time(fromStore, OURS, () => cycles[0].resume());
        await ours.settle();
      }
    } finally {
      await Promise.all([ours.close(), byHand.close()]);
    }
    if (heapMib > USUAL_MIB) continue;
    timelines.push(await resumes.table(`Resume, ${heapMib} MiB`));
    timelines.push(await pauses.table(`Pause, ${heapMib} MiB`));
  }
  return timelines.join("\n\n");
}

/** Times one subject's pauses and resumes, and checks that its memory comes back. */
export class Cycle {
  private constructor(
    private readonly subject: Subject,
    private readonly side: string,
    private readonly heapMib: number,
    private readonly secret: string,
    private readonly timelines?: Record<"resumes" | "pauses", Timeline>,
  ) {}

  static async begin(
    subject: Subject,
    side: string,
    heapMib: number,
    timelines?: Cycle["timelines"],
  ) {
    const cycle = new Cycle(subject, side, heapMib, await subject.start(), timelines);
    // The first cycle warms what a long-lived node has warm already.
    await subject.pause();
    await subject.settle();
    await cycle.resume();
    await subject.settle();
    return cycle;
  }

  /** Returns how long the resume took. */
  async run(samples: Samples, cache: "warm" | "cold"): Promise<number> {
    const { subject, side, heapMib } = this;
    const timelines = cache === "warm" ? this.timelines : undefined;
    // A plain `runsc checkpoint` with connections open can come back deaf, so the baseline has none.
    const sockets = Array.from({ length: side === OURS ? OPEN_CONNECTIONS : 0 }, () =>
      connect(8000, subject.address).on("error", () => {}),
    );
    await Promise.all(sockets.map((socket) => once(socket, "connect")));
    await this.prepare();
    const pause = () => subject.pause();
    await samples.time(pauseRow(heapMib), side, () => timelines?.pauses.follow(pause) ?? pause());
    for (const socket of sockets) socket.destroy();
    await subject.settle();
    if (cache === "cold") await evict(subject.savedIn);
    await this.prepare();

    const began = performance.now();
    await (timelines?.resumes.follow(() => this.resume()) ?? this.resume());
    const resumeMs = performance.now() - began;
    samples.add(resumeRow(heapMib, cache), side, resumeMs);
    await subject.settle();
    return resumeMs;
  }

  prepare(): Promise<void> {
    return fetchMemory(Math.min(2 * this.heapMib + 256, 2000));
  }

  async resume(): Promise<void> {
    if ((await this.subject.resume()) !== this.secret)
      throw new Error(`${this.side} lost its memory.`);
  }
}
