import type { Bootstrap } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { orNothing } from "../errors.js";
import { isGivingWay } from "../kernel/hold.js";
import { BombGuard } from "./bomb-guard.js";
import { MemoryGuard } from "./memory-guard.js";
import { Standstill } from "./standstill.js";

const LONGEST_GAP_MS = 500;

/** Kills a command that uses up the memory or the processes. It works while the node is down. */
export class Watchdog {
  readonly #memory: MemoryGuard;
  readonly #bombs: BombGuard;

  constructor(
    private readonly instance: Bootstrap,
    private readonly workloadPid: () => number | undefined,
  ) {
    this.#memory = new MemoryGuard(instance, workloadPid);
    this.#bombs = new BombGuard(instance, workloadPid);
    if (instance.kernel) this.#lookIn(0);
  }

  freeMemory(bytes: number): void {
    this.#work(performance.now(), (standstill) => this.#memory.free(bytes, standstill));
  }

  #lookIn(gapMs: number): void {
    const dueMs = performance.now() + gapMs;
    const look = () => {
      // Only Linux holds its workload, and it has limits of its own meanwhile.
      if (isGivingWay()) return this.#lookIn(LONGEST_GAP_MS);
      const gaps = [
        this.#work(dueMs, (standstill) => this.#bombs.look(standstill)),
        // The clock jumps across a restore, which is no reason to stop anything.
        this.#work(performance.now(), (standstill) => this.#memory.look(standstill)),
      ];
      this.#lookIn(Math.min(LONGEST_GAP_MS, ...gaps.map((it) => it ?? LONGEST_GAP_MS)));
    };
    setTimeout(look, gapMs);
  }

  #work<T>(dueMs: number, work: (standstill: Standstill) => T): T | undefined {
    const standstill = new Standstill(this.instance.kernel, this.workloadPid(), dueMs);
    // A workload can unmount /proc, and may mount it again.
    const result = orNothing(() => work(standstill));
    standstill.end();
    return result;
  }
}
