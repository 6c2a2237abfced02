import type { Clock } from "../../src/core/clock.js";

interface Timer {
  atMs: number;
  fire(): void;
}

/** Lets every promise that can go on do so. */
export const flush = () => new Promise((resolve) => setImmediate(resolve));

/** Time that passes only when the history says so. All of its timers are the node's. */
export class SimulatedClock implements Clock {
  #nowMs = Date.UTC(2030, 0, 1);
  /** The next to fire comes first. */
  #timers: Timer[] = [];

  now(): number {
    return this.#nowMs;
  }

  sleep(ms: number, signal?: AbortSignal): Promise<void> {
    return new Promise((resolve, reject) => {
      signal?.throwIfAborted();
      const abort = () => {
        this.#timers = this.#timers.filter((other) => other !== timer);
        reject(signal?.reason);
      };
      const fire = () => {
        signal?.removeEventListener("abort", abort);
        resolve();
      };
      const timer = { atMs: this.#nowMs + Math.ceil(ms), fire };
      const before = this.#timers.findLastIndex(({ atMs }) => atMs <= timer.atMs);
      this.#timers.splice(before + 1, 0, timer);
      signal?.addEventListener("abort", abort);
    });
  }

  /** Fires timers one at a time, until the time has passed or `isEnough` says so before one. */
  async advance(ms: number, isEnough = () => false): Promise<void> {
    const endMs = this.#nowMs + ms;
    for (await flush(); !isEnough(); await flush()) {
      const [next] = this.#timers;
      this.#nowMs = Math.min(next?.atMs ?? endMs, endMs);
      if (!next || next.atMs > endMs) return;
      this.#timers.shift();
      next.fire();
    }
  }

  /** Whoever sleeps now never wakes, which is how a node dies. */
  dropTimers(): void {
    this.#timers = [];
  }
}
