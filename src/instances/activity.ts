import type { Clock } from "../core/clock.js";

const MAX_TIMESTAMP_MS = Date.UTC(9999, 11, 31);
/** How long getting ready counts as use. The SDK waits as long for an instance to be ready. */
const STARTUP_MS = 300_000;

/**
 * When each running instance was last used. It is kept in memory, since a write for every command
 * would be slow. An instance that a new node finds running therefore gets a whole TTL.
 */
export class Activity {
  readonly #lastUseMs = new Map<string, number>();
  readonly #holds = new Map<string, number>();
  /** When the workload last got something new to do. */
  readonly #lastWorkMs = new Map<string, number>();
  readonly #declaredIdle = new Set<string>();
  /** Until when an instance may go on getting ready. It is 0 once that is over. */
  readonly #startupEndMs = new Map<string, number>();
  readonly #sinceMs: number;

  constructor(private readonly clock: Clock) {
    this.#sinceMs = clock.now();
  }

  touch(instanceId: string): void {
    this.#lastUseMs.set(instanceId, this.clock.now());
  }

  /** Counts the instance as in use until the signal aborts. */
  hold(instanceId: string, until: AbortSignal): void {
    this.touch(instanceId);
    this.noteWork(instanceId);
    if (until.aborted) return;
    this.#holds.set(instanceId, (this.#holds.get(instanceId) ?? 0) + 1);
    until.addEventListener("abort", () => {
      const left = (this.#holds.get(instanceId) ?? 1) - 1;
      if (left > 0) this.#holds.set(instanceId, left);
      else this.#holds.delete(instanceId);
      if (this.#lastUseMs.has(instanceId)) this.touch(instanceId);
    });
  }

  /** Takes back every idle declaration that was made before now. */
  noteWork(instanceId: string): void {
    this.#lastWorkMs.set(instanceId, this.clock.now());
    this.#declaredIdle.delete(instanceId);
  }

  /** Whether the declaration counts. One from before this node began may have missed some work. */
  declareIdle(instanceId: string, atMs: number): boolean {
    const counts = atMs >= (this.#lastWorkMs.get(instanceId) ?? this.#sinceMs);
    if (counts) this.#declaredIdle.add(instanceId);
    return counts;
  }

  /** The workload has said so, and the uses that were going on then have ended. */
  isIdle(instanceId: string): boolean {
    return this.#declaredIdle.has(instanceId) && !this.#holds.has(instanceId);
  }

  /**
   * Notes a running instance's readiness, and gives the time at which its startup ends at the latest,
   * or 0 if it has been ready since it was started or resumed. Its TTL begins only after that.
   */
  startupEndMs(instanceId: string, isReady: boolean): number {
    const nowMs = this.clock.now();
    const earlier = this.#startupEndMs.get(instanceId);
    if (isReady && earlier) this.touch(instanceId);
    const endMs = isReady ? 0 : (earlier ?? nowMs + STARTUP_MS);
    this.#startupEndMs.set(instanceId, endMs);
    return endMs;
  }

  /** The idle time begins anew when it is next asked for, which is when the instance runs. */
  restartTtl(instanceId: string): void {
    this.#lastUseMs.delete(instanceId);
  }

  /** The instance has stopped running. */
  forget(instanceId: string): void {
    this.restartTtl(instanceId);
    this.#lastWorkMs.delete(instanceId);
    this.#startupEndMs.delete(instanceId);
    this.#declaredIdle.delete(instanceId);
  }

  /** When a running instance's TTL ends if nothing more happens. A huge TTL saturates. */
  ttlDeadlineMs(instanceId: string, ttlSeconds: bigint, isReady: boolean): number {
    const startupEndMs = this.startupEndMs(instanceId, isReady);
    if (this.#holds.has(instanceId) || !this.#lastUseMs.has(instanceId)) this.touch(instanceId);
    const lastUseMs = Math.max(this.#lastUseMs.get(instanceId) ?? 0, startupEndMs);
    return Math.min(lastUseMs + Number(ttlSeconds) * 1000, MAX_TIMESTAMP_MS);
  }
}
