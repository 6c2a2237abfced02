import { once } from "node:events";
import { setTimeout } from "node:timers/promises";
import { busyboxImage } from "../test/support/images.js";
import type { Rig } from "./rig.js";
import { BASELINE, OURS, quantile } from "./samples.js";
import { ThroughNode } from "./subject.js";

const KEY_GAP_MS = 5;
const QUIET_MS = 1500;

/** Types on one instance's terminal, on a quiet node and while another instance pauses. */
export async function measureEcho({ node, barista, image, samples, rounds }: Rig) {
  const large = await ThroughNode.create(node, image, 1024);
  await large.start();
  const box = await barista.run(await busyboxImage());
  const terminal = await box.spawn(["sh", "-c", "stty raw -echo; echo; exec cat"], {
    terminal: { rows: 24, cols: 80 },
  });
  await once(terminal.stdout, "data");

  async function typeDuring(work: Promise<unknown>): Promise<number> {
    const times: number[] = [];
    let isOver = false;
    const ended = work.finally(() => {
      isOver = true;
    });
    while (!isOver) {
      const began = performance.now();
      terminal.stdin.write("x");
      await once(terminal.stdout, "data");
      times.push(performance.now() - began);
      await setTimeout(KEY_GAP_MS);
    }
    await ended;
    return quantile(times, 0.99);
  }

  const row = samples.aim("Keystroke echo, p99, while another instance pauses 1 GiB", { more: 50 });
  for (let round = 0; round < rounds; round++) {
    await large.settle();
    samples.add(row, BASELINE, await typeDuring(setTimeout(QUIET_MS)));
    samples.add(row, OURS, await typeDuring(large.pause()));
    await large.resume();
  }
  await terminal.kill();
  await terminal.wait();
  return undefined;
}
