import pLimit, { type LimitFunction } from "p-limit";
import { type Background, SECOND_MS } from "./background.js";

const LONGEST_RETRY_GAP_MS = 10 * SECOND_MS;

/** Does some work for each subject that is added, once however often that is, and again until it succeeds. */
export class WorkQueue {
  /** What the last try failed with, until one succeeds. */
  readonly failures = new Map<string, unknown>();
  /** The subjects that wait or are being worked on, and whether they have been added again. */
  readonly #due = new Map<string, boolean>();
  readonly #inTurn: LimitFunction;

  constructor(
    private readonly background: Background,
    private readonly options: {
      atOnce: number;
      delayMs: number;
      /** Gives false to be tried again. */
      work(subject: string): Promise<unknown>;
      onFirstFailure(subject: string, error: unknown): void;
    },
  ) {
    this.#inTurn = pLimit(options.atOnce);
  }

  add(subject: string): void {
    const isUnderWay = this.#due.has(subject);
    this.#due.set(subject, true);
    if (!isUnderWay) void this.#run(subject);
  }

  async #run(subject: string): Promise<void> {
    const { signal } = this.background;
    const { delayMs, work, onFirstFailure } = this.options;
    const attempt = () => {
      this.#due.set(subject, false);
      return signal.aborted || work(subject);
    };
    for (let gapMs = delayMs; this.#due.get(subject) && !signal.aborted; ) {
      await this.background.sleep(gapMs);
      try {
        if ((await this.#inTurn(attempt)) === false) this.#due.set(subject, true);
        else this.failures.delete(subject);
        gapMs = delayMs;
      } catch (error) {
        if (!this.failures.has(subject) && !signal.aborted) onFirstFailure(subject, error);
        this.failures.set(subject, error);
        this.#due.set(subject, true);
        gapMs = Math.min(gapMs + SECOND_MS, LONGEST_RETRY_GAP_MS);
      }
    }
    this.#due.delete(subject);
  }
}
