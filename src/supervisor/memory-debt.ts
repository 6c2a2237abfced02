import { SECOND_MS } from "../core/background.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import { sandboxOf } from "../instances/sandboxes.js";
import type { Engine } from "../instances/verb.js";
import { idOf } from "../journal/records.js";
import type { Running } from "./while-running.js";

/** The guest is not trusted to give back what it was lent. */
const LONGEST_DEBT_MS = 60_000;
/** The agent has as a rule seen the shortage itself, and needs only the loan in order to end it. */
const GRACE_MS = 2 * SECOND_MS;
const GUEST_TIMEOUT_MS = 5000;

/**
 * Memory that a running instance has beyond its limit, on a runtime that lends it. It lasts as long as the
 * sandbox, since a guest can ask for a checkpoint.
 */
export class MemoryDebt {
  #owedMs = 0;

  /** Has the guest kill processes for what it owes. It gives false if that has not helped in time. */
  async collect(
    { sandboxes, engine }: { sandboxes: Sandboxes; engine: Pick<Engine, "unlessBusy"> },
    { record, background }: Running,
  ): Promise<boolean> {
    const { clock, signal } = background;
    const startedMs = clock.now();
    let bytes = 0;
    // A save has a loan of its own.
    await engine.unlessBusy(idOf(record), async () => {
      bytes = (await sandboxes.runtimeOf(record).reviewMemoryLoan?.(sandboxOf(record))) ?? 0;
      if (bytes === 0) this.#owedMs = 0;
    });
    if (bytes === 0) return true;
    if (this.#owedMs > LONGEST_DEBT_MS) return false;
    if (this.#owedMs >= GRACE_MS) {
      await sandboxes
        .channelTo(record)
        .client.freeMemory({ bytes: BigInt(bytes) }, { signal, timeoutMs: GUEST_TIMEOUT_MS })
        .catch(() => {});
    }
    this.#owedMs += SECOND_MS + clock.now() - startedMs;
    return true;
  }
}
