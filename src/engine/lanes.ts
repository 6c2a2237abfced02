import { Wakeup } from "../core/wakeup.js";

/** Work that has a target to itself. */
export interface LaneWork {
  /** Resolves once it acts on the target no more. */
  readonly settled: Promise<void>;
  /** Resolves once it has tidied up as well. */
  readonly ended: Promise<void>;
  cancel(): void;
}

/** For each target, the work in progress and the queue of requests that wait for it. */
export class Lanes {
  readonly #work = new Map<string, LaneWork>();
  /** A waiting request is the function that wakes it. */
  readonly #queues = new Map<string, (() => void)[]>();

  latest(lane: string): LaneWork | undefined {
    return this.#work.get(lane);
  }

  all(): LaneWork[] {
    return [...this.#work.values()];
  }

  occupy(lane: string, work: LaneWork): void {
    this.#work.set(lane, work);
    void work.ended.then(() => {
      if (this.#work.get(lane) === work) this.#work.delete(lane);
    });
  }

  hasQueue(lane: string): boolean {
    return this.#queues.has(lane);
  }

  /** Runs `attempt` at the front of the lane's queue. If the signal aborts before, it throws the reason. */
  async inQueue<T>(lane: string, signal: AbortSignal, attempt: () => Promise<T>): Promise<T> {
    const queue = this.#queues.get(lane) ?? [];
    this.#queues.set(lane, queue);
    const turn = new Wakeup();
    queue.push(turn.wake);
    signal.addEventListener("abort", turn.wake);
    try {
      while (queue[0] !== turn.wake) {
        signal.throwIfAborted();
        await turn.wait();
      }
      return await attempt();
    } finally {
      signal.removeEventListener("abort", turn.wake);
      queue.splice(queue.indexOf(turn.wake), 1);
      if (queue.length === 0) this.#queues.delete(lane);
      queue[0]?.();
    }
  }
}
