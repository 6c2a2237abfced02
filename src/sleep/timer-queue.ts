import type { Clock } from "../core/clock.js";

/** The host's clock may be set, or the host suspended, while the timer runs. */
const LONGEST_SLEEP_MS = 1000;

/** One timer for any number of keys, each of which has one time. */
export class TimerQueue {
  readonly #dueMs = new Map<string, number>();
  /** No key is due before this. */
  #earliestMs = Infinity;
  #interrupt = () => {};

  constructor(private readonly clock: Clock) {}

  /** Sets the key's time, or with none takes the key out. */
  set(key: string, atMs: number | undefined): void {
    if (atMs === undefined) return void this.#dueMs.delete(key);
    this.#dueMs.set(key, atMs);
    if (atMs >= this.#earliestMs) return;
    this.#earliestMs = atMs;
    if (atMs < this.clock.now() + LONGEST_SLEEP_MS) this.#interrupt();
  }

  /** Takes out each key whose time has come, and calls `fire` with it, until the signal aborts. */
  async run(fire: (key: string) => void, signal: AbortSignal): Promise<void> {
    signal.addEventListener("abort", () => this.#interrupt());
    while (!signal.aborted) {
      for (const key of this.#takeDue()) fire(key);
      const sleeping = new AbortController();
      this.#interrupt = () => sleeping.abort();
      const leftMs = Math.max(0, this.#earliestMs - this.clock.now());
      await this.clock.sleep(Math.min(leftMs, LONGEST_SLEEP_MS), sleeping.signal).catch(() => {});
    }
  }

  #takeDue(): string[] {
    const nowMs = this.clock.now();
    if (this.#earliestMs > nowMs) return [];
    const due: string[] = [];
    this.#earliestMs = Infinity;
    for (const [key, atMs] of this.#dueMs) {
      if (atMs <= nowMs) due.push(key);
      else this.#earliestMs = Math.min(this.#earliestMs, atMs);
    }
    for (const key of due) this.#dueMs.delete(key);
    return due;
  }
}
