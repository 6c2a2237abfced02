// Pauses and resumes through a node and by hand: the same workload, in the same run, taking turns.
import { once } from "node:events";
import { connect } from "node:net";
import type { Rig } from "./rig.js";
import { RunscByHand } from "./runsc-by-hand.js";
import { BASELINE, OURS, type Samples, type Target } from "./samples.js";
import { evict, fetchMemory, type Subject, ThroughNode } from "./subject.js";
import { Timeline } from "./timeline.js";

const OPEN_CONNECTIONS = 5;
const [SMALL_MIB, USUAL_MIB, LARGE_MIB] = [16, 256, 1024];
const RESUME_TARGETS: Record<number, Target> = {
  [SMALL_MIB]: { times: 1 },
  [USUAL_MIB]: { times: 1.25 },
  [LARGE_MIB]: { times: 0.3 },
};
const PAUSE_TARGETS: Record<number, Target> = {
  [SMALL_MIB]: { times: 1.5 },
  [USUAL_MIB]: { times: 1.25 },
  [LARGE_MIB]: { times: 1.15 },
};

export const resumeRow = (heapMib: number, cache: "warm" | "cold") =>
  `Resume, ${heapMib} MiB, ${cache} cache`;
export const pauseRow = (heapMib: number) => `Durable pause, ${heapMib} MiB`;

export async function measureWake(rig: Rig): Promise<string> {
  const { node, samples, image, rootfs } = rig;
  const resumes = new Timeline(node, "The workload's first reply");
  const pauses = new Timeline(node, "The reply to the client");
  const subjects: Subject[] = [];
  try {
    const sizes = [];
    for (const heapMib of rig.heapsMib) {
      const subject = await ThroughNode.create(node, image, heapMib);
      const dir = `${node.dir}/by-hand-${heapMib}`;
      const bare = await RunscByHand.create(rig.runsc, dir, rootfs, heapMib);
      subjects.push(subject, bare);
      const timelines = heapMib === SMALL_MIB ? { resumes, pauses } : undefined;
      const ours = await Cycle.begin(subject, OURS, heapMib, timelines);
      sizes.push({ heapMib, subject, ours, byHand: await Cycle.begin(bare, BASELINE, heapMib) });
      samples.aim(resumeRow(heapMib, "warm"), RESUME_TARGETS[heapMib]);
      samples.aim(pauseRow(heapMib), PAUSE_TARGETS[heapMib]);
    }
    samples.aim(resumeRow(LARGE_MIB, "cold"), RESUME_TARGETS[LARGE_MIB]);
    const bySize = samples.aim(`Resume, ${LARGE_MIB} MiB against ${SMALL_MIB} MiB`, { times: 1.5 });

    for (let round = 0; round < rig.rounds; round++) {
      for (const { heapMib, subject, ours, byHand } of sizes) {
        const warmMs = await ours.run(samples, "warm");
        await byHand.run(samples, "warm");
        if (heapMib !== USUAL_MIB)
          samples.add(bySize, heapMib === LARGE_MIB ? OURS : BASELINE, warmMs);
        if (round % 2 === 1) continue;
        for (const cycle of [ours, byHand]) await cycle.run(samples, "cold");
        if (heapMib !== USUAL_MIB) continue;
        const fromStore = samples.aim(`Resume from the page store, ${heapMib} MiB`, { times: 3 });
        samples.add(fromStore, BASELINE, warmMs);
        await subject.pause();
        await node.gc();
        await subject.settle();
        await ours.prepare();
        await samples.time(fromStore, OURS, () => ours.resume());
        await subject.settle();
      }
    }
  } finally {
    await Promise.all(subjects.map((subject) => subject.close()));
  }
  const tables = [
    resumes.table(`Resume, ${SMALL_MIB} MiB`),
    pauses.table(`Pause, ${SMALL_MIB} MiB`),
  ];
  return (await Promise.all(tables)).join("\n\n");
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
