// A wake that loads memory lazily must not cost more than it saves when the workload then reads all of it.
import { readFileSync } from "node:fs";
import { isDeepStrictEqual } from "node:util";
import { ask } from "../test/support/workload.js";
import type { Rig } from "./rig.js";
import { RunscByHand } from "./runsc-by-hand.js";
import { BASELINE, OURS } from "./samples.js";
import { evict, fetchMemory, type Subject, ThroughNode } from "./subject.js";

const HEAP_MIB = 500;
const SOURCE = readFileSync(new URL("../test/workloads/agent-heap.cjs", import.meta.url), "utf8");
/** Left to itself, V8 would size its heap by the memory that it sees, which differs between the sides. */
const COMMAND = ["/usr/bin/node", "--max-old-space-size=2048", "-e", SOURCE];

/** Times a wake together with the turn that follows it. */
export async function measureAgentTurn(rig: Rig): Promise<undefined> {
  const { node, samples, image, rootfs } = rig;
  const sides: Record<string, Subject> = {
    [OURS]: await ThroughNode.create(node, image, HEAP_MIB, {}, [], COMMAND),
    [BASELINE]: await RunscByHand.create(rig.runsc, `${node.dir}/agent`, rootfs, HEAP_MIB, COMMAND),
  };
  const expected = new Map<Subject, unknown>();

  async function cycle(subject: Subject, cache: "warm" | "cold"): Promise<number> {
    await subject.pause();
    await subject.settle();
    if (cache === "cold") await evict(subject.savedIn);
    await fetchMemory(2 * HEAP_MIB + 256);
    const began = performance.now();
    await subject.resume();
    const reply = await ask(subject.address, "turn");
    const tookMs = performance.now() - began;
    if (!isDeepStrictEqual(reply, expected.get(subject)))
      throw new Error("An agent's heap changed.");
    await subject.settle();
    return tookMs;
  }

  try {
    for (const subject of Object.values(sides)) {
      await subject.start();
      expected.set(subject, await ask(subject.address, "turn"));
      // The first cycle warms what a long-lived node has warm already.
      await cycle(subject, "warm");
    }
    for (let round = 0; round < rig.rounds; round++) {
      for (const cache of round % 2 === 0 ? (["warm", "cold"] as const) : (["warm"] as const)) {
        const row = `Resume and an agent's turn, ${HEAP_MIB} MiB of objects, ${cache} cache`;
        samples.aim(row, { times: 1 });
        for (const [side, subject] of Object.entries(sides))
          samples.add(row, side, await cycle(subject, cache));
      }
    }
  } finally {
    await Promise.all(Object.values(sides).map((subject) => subject.close()));
  }
}
