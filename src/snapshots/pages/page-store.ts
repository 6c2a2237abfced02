import { once } from "node:events";
import { availableParallelism } from "node:os";
import { Worker } from "node:worker_threads";
import pLimit from "p-limit";
import { Damage } from "./framing.js";
import type { JobArguments, JobName, JobResult } from "./jobs.js";
import type { Flags } from "./throttle.js";

export interface JobRequest extends Flags {
  dir: string;
  claimedPath?: string;
  name: JobName;
  args: unknown[];
}

export type JobOutcome = { result: unknown } | { failure: string; isDamage: boolean };
export type JobReply = JobOutcome & { findings: string[] };

/** The jobs for which no instance waits. */
const BACKGROUND_JOBS: JobName[] = ["compact", "sweep", "scrub"];

const sharedNumber = () => new Int32Array(new SharedArrayBuffer(4));

/**
 * Compressed pages, each stored once however many snapshots have it. Every job has a thread of its
 * own, so the node's event loop stays free and an idle store takes no memory.
 */
export class PageStore {
  readonly #waking = sharedNumber();
  /** A crowd of wakes would otherwise have a thread each, and all count on the same free space. */
  readonly #expansions = pLimit(availableParallelism());

  /** Is told of the damage that jobs get past. */
  report: (finding: string) => void = () => {};

  constructor(
    readonly dir: string,
    private readonly claimedPath?: string,
  ) {}

  /** While this is set, background jobs wait. */
  giveWay(isWaking: boolean): void {
    Atomics.store(this.#waking, 0, Number(isWaking));
  }

  /** A job that is cancelled has stopped by the time that this rejects. */
  run<Name extends JobName>(name: Name, args: JobArguments<Name>, signal?: AbortSignal) {
    const work = () => this.#inThread(name, args, signal);
    return name === "expand" ? this.#expansions(work) : work();
  }

  async #inThread<Name extends JobName>(
    name: Name,
    args: JobArguments<Name>,
    signal?: AbortSignal,
  ): Promise<JobResult<Name>> {
    signal?.throwIfAborted();
    const cancelled = sharedNumber();
    const waking = BACKGROUND_JOBS.includes(name) ? this.#waking : undefined;
    const { dir, claimedPath } = this;
    const workerData: JobRequest = { dir, claimedPath, name, args, cancelled, waking };
    const thread = new Worker(new URL("./page-thread.js", import.meta.url), { workerData });
    const cancel = () => Atomics.store(cancelled, 0, 1);
    signal?.addEventListener("abort", cancel);
    try {
      const [reply] = (await once(thread, "message")) as [JobReply];
      for (const finding of reply.findings) this.report(finding);
      signal?.throwIfAborted();
      if ("result" in reply) return reply.result as JobResult<Name>;
      throw reply.isDamage ? new Damage(reply.failure) : new Error(reply.failure);
    } finally {
      signal?.removeEventListener("abort", cancel);
    }
  }
}
