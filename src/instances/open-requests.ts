import type { Clock } from "../core/clock.js";
import { Wakeup } from "../core/wakeup.js";

/** How long a capture waits for the workload to answer. */
const GRACE_MS = 5000;

export interface OpenRequest {
  /** A WebSocket or an event stream, whose end is not worth waiting for. */
  isEndless: boolean;
  cut(): void;
}

/** The gateway's requests that are with a workload now, and that a capture would break. */
export class OpenRequests {
  readonly #open = new Map<string, Set<OpenRequest>>();
  readonly #waiting = new Map<string, Wakeup>();

  constructor(private readonly clock: Clock) {}

  /** Counts the request as open until the signal aborts. */
  add(instanceId: string, request: OpenRequest, until: AbortSignal): void {
    const open = this.#open.get(instanceId) ?? new Set();
    this.#open.set(instanceId, open.add(request));
    until.addEventListener("abort", () => {
      open.delete(request);
      if (open.size === 0) this.#open.delete(instanceId);
      this.#waiting.get(instanceId)?.wake();
    });
  }

  of(instanceId: string): OpenRequest[] {
    return [...(this.#open.get(instanceId) ?? [])];
  }

  /** Gives the requests a little time to end. Only the instance's one operation calls this. */
  async letFinish(instanceId: string, signal: AbortSignal): Promise<void> {
    const isAwaited = () => this.of(instanceId).some(({ isEndless }) => !isEndless);
    if (!isAwaited()) return;
    const wakeup = new Wakeup();
    const finished = new AbortController();
    let isTimeUp = false;
    void this.clock
      .sleep(GRACE_MS, AbortSignal.any([signal, finished.signal]))
      .catch(() => {})
      .then(() => {
        isTimeUp = true;
        wakeup.wake();
      });
    this.#waiting.set(instanceId, wakeup);
    while (isAwaited() && !isTimeUp) await wakeup.wait();
    this.#waiting.delete(instanceId);
    finished.abort();
  }

  cutAll(instanceId: string): void {
    for (const request of this.of(instanceId)) request.cut();
  }
}
