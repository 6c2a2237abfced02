import { sandboxOf } from "../instances/sandboxes.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import { type Context, TICK_MS } from "./repeat.js";

/** The guest is not trusted to give back what it was lent. */
const LONGEST_DEBT_MS = 60_000;
/** The agent has as a rule seen the shortage itself, and needs only the loan in order to end it. */
const GRACE_MS = 2 * TICK_MS;
const GUEST_TIMEOUT_MS = 5000;

/**
 * Memory that a running instance has beyond its limit, on a runtime that lends it. It lasts as long as the
 * sandbox, since a guest can ask for a checkpoint.
 */
export class MemoryDebt {
  #owedMs = 0;

  /** Has the guest kill processes for what it owes. It gives false if that has not helped in time. */
  async collect({ services, engine, signal }: Context, record: InstanceRecord): Promise<boolean> {
    const { sandboxes, clock } = services;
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
    this.#owedMs += TICK_MS + clock.now() - startedMs;
    return true;
  }
}
