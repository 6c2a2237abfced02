import type { Clock } from "../core/clock.js";

/** Allows something at most `limit` times in any span of `spanMs`. */
export class Rate {
  #timesMs: number[] = [];

  constructor(
    private readonly clock: Clock,
    private readonly limit: number,
    private readonly spanMs: number,
  ) {}

  /** Whether it is allowed now. If so, it is counted. */
  take(): boolean {
    const nowMs = this.clock.now();
    this.#timesMs = this.#timesMs.filter((atMs) => Math.abs(nowMs - atMs) < this.spanMs);
    return this.#timesMs.length < this.limit && this.#timesMs.push(nowMs) > 0;
  }
}
