import type { Clock } from "../core/clock.js";

const MAX_TIMESTAMP_MS = Date.UTC(9999, 11, 31);

/**
 * When each running instance was last used. It is kept in memory, since a write for every command
 * would be slow. An instance that a new node finds running therefore gets a whole TTL.
 */
export class Activity {
  readonly #lastUseMs = new Map<string, number>();
  readonly #holds = new Map<string, number>();

  constructor(private readonly clock: Clock) {}

  touch(instanceId: string): void {
    this.#lastUseMs.set(instanceId, this.clock.now());
  }

  /** Counts the instance as in use until the signal aborts. */
  hold(instanceId: string, until: AbortSignal): void {
    this.touch(instanceId);
    if (until.aborted) return;
    this.#holds.set(instanceId, (this.#holds.get(instanceId) ?? 0) + 1);
    until.addEventListener("abort", () => {
      const left = (this.#holds.get(instanceId) ?? 1) - 1;
      if (left > 0) this.#holds.set(instanceId, left);
      else this.#holds.delete(instanceId);
      if (this.#lastUseMs.has(instanceId)) this.touch(instanceId);
    });
  }

  /** The instance has stopped running. Its idle time begins anew when it is next asked for. */
  forget(instanceId: string): void {
    this.#lastUseMs.delete(instanceId);
  }

  /** When a running instance's TTL ends if nothing more happens. A huge TTL saturates. */
  ttlDeadlineMs(instanceId: string, ttlSeconds: bigint): number {
    if (this.#holds.has(instanceId) || !this.#lastUseMs.has(instanceId)) this.touch(instanceId);
    const lastUseMs = this.#lastUseMs.get(instanceId) ?? 0;
    return Math.min(lastUseMs + Number(ttlSeconds) * 1000, MAX_TIMESTAMP_MS);
  }
}
