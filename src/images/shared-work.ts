export interface Watcher {
  signal: AbortSignal;
  onProgress(text: string): void;
}

interface Job<T> {
  result: Promise<T>;
  watchers: Set<Watcher>;
  controller: AbortController;
}

/** Lets callers who want the same thing share one job, which runs while any of them still waits. */
export class SharedWork<T> {
  readonly #jobs = new Map<string, Job<T>>();

  /** Joins the job with this key, or starts it. The last caller to abort waits for its clean-up. */
  async join(key: string, caller: Watcher, work: (all: Watcher) => Promise<T>): Promise<T> {
    caller.signal.throwIfAborted();
    const watcher = { ...caller };
    const job = this.#jobs.get(key) ?? this.#start(key, watcher, work);
    job.watchers.add(watcher);

    let leave = () => {};
    try {
      return await new Promise<T>((resolve, reject) => {
        leave = () => {
          job.watchers.delete(watcher);
          if (job.watchers.size > 0) return reject(caller.signal.reason);
          this.#forget(key, job);
          job.controller.abort(caller.signal.reason);
        };
        caller.signal.addEventListener("abort", leave);
        job.result.then(resolve, reject);
      });
    } finally {
      caller.signal.removeEventListener("abort", leave);
    }
  }

  #start(key: string, first: Watcher, work: (all: Watcher) => Promise<T>): Job<T> {
    const watchers = new Set([first]);
    const controller = new AbortController();
    const onProgress = (text: string) => {
      for (const watcher of watchers) watcher.onProgress(text);
    };
    const result = work({ signal: controller.signal, onProgress });
    const job: Job<T> = {
      result: result.finally(() => this.#forget(key, job)),
      watchers,
      controller,
    };
    this.#jobs.set(key, job);
    return job;
  }

  #forget(key: string, job: Job<T>): void {
    if (this.#jobs.get(key) === job) this.#jobs.delete(key);
  }
}
