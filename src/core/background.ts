import { setMaxListeners } from "node:events";
import type { Logger } from "pino";
import type { Clock } from "./clock.js";
import { messageOf } from "./errors.js";

export const SECOND_MS = 1000;

/** Runs the loops that nobody waits for, until its signal aborts. */
export class Background {
  constructor(
    readonly clock: Clock,
    readonly log: Logger,
    readonly signal: AbortSignal,
  ) {
    // Every loop that sleeps is a listener.
    setMaxListeners(0, signal);
  }

  /** It never rejects, and ends early when the signal aborts. */
  sleep(ms: number): Promise<void> {
    return this.clock.sleep(ms, this.signal).catch(() => {});
  }

  /**
   * Runs a check again and again. One that returns a number waits that long instead of `gapMs`. A
   * failure is logged when it is new, and the check is tried again.
   */
  async repeat(name: string, gapMs: number, check: () => Promise<unknown>): Promise<void> {
    let lastFailure = "";
    while (!this.signal.aborted) {
      let waitMs = gapMs;
      try {
        const asked = await check();
        if (typeof asked === "number") waitMs = asked;
        lastFailure = "";
      } catch (caught) {
        const error = messageOf(caught);
        if (error !== lastFailure && !this.signal.aborted) {
          this.log.warn({ check: name, error }, "check failed");
        }
        lastFailure = error;
      }
      await this.sleep(waitMs);
    }
  }
}
