import type { Clock } from "../core/clock.js";
import { describeLimit, noteLimit } from "../instances/limit-reports.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import { sandboxOf } from "../instances/sandboxes.js";
import type { Journal } from "../journal/journal.js";
import type { InstanceRecord } from "../journal/records.js";
import { idOf } from "../journal/records.js";
import type { Limit } from "../runtimes/limits.js";
import { explainLimit } from "../runtimes/limits.js";

/** A limit is news again only after this long clear of it, so that a guest cannot flood the events. */
const QUIET_MS = 10 * 60_000;

/** Reports the limits that one instance runs into. */
export class LimitReporter {
  readonly #lastSeenMs = new Map<Limit, number>();

  constructor(
    private readonly journal: Journal,
    private readonly clock: Clock,
  ) {}

  async report(record: InstanceRecord, limits: Limit[]): Promise<void> {
    for (const limit of limits) {
      const nowMs = this.clock.now();
      const isNews = nowMs - (this.#lastSeenMs.get(limit) ?? -Infinity) > QUIET_MS;
      this.#lastSeenMs.set(limit, nowMs);
      if (!isNews) continue;
      await noteLimit(this.journal, idOf(record), limit, nowMs);
      await this.journal.degrade(idOf(record), describeLimit(record, limit));
    }
  }
}

export async function limitsOf(sandboxes: Sandboxes, record: InstanceRecord): Promise<Limit[]> {
  const agent = () => sandboxes.channelTo(record).client;
  return sandboxes.runtimeOf(record).limitsReached(sandboxOf(record), agent);
}

/** The limit that best explains an end, in words that follow "it". A stop need not wait for one. */
export async function causeOfEnd(
  sandboxes: Sandboxes,
  record: InstanceRecord,
  known?: Limit,
): Promise<string | undefined> {
  const [limit] = known ? [known] : await limitsOf(sandboxes, record).catch(() => []);
  return limit && explainLimit(limit, record.instance.resources);
}
