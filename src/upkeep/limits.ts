import { describeLimit, noteLimit } from "../instances/limit-reports.js";
import { sandboxOf } from "../instances/sandboxes.js";
import type { Services } from "../instances/services.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import { explainLimit, type Limit } from "../runtimes/limits.js";
import { degrade } from "./repeat.js";

/** A limit is news again only after this long clear of it, so that a guest cannot flood the events. */
const QUIET_MS = 10 * 60_000;

/** When an instance was last seen at each limit. */
export type Sightings = Map<Limit, number>;

/** Reports each limit that a running instance has newly run into. */
export async function reportLimits(
  services: Services,
  record: InstanceRecord,
  limits: Limit[],
  sightings: Sightings,
): Promise<void> {
  for (const limit of limits) {
    const nowMs = services.clock.now();
    if (nowMs - (sightings.get(limit) ?? Number.NEGATIVE_INFINITY) > QUIET_MS) {
      sightings.set(limit, nowMs);
      await noteLimit(services.journal, idOf(record), limit, nowMs);
      await degrade(services, idOf(record), describeLimit(record, limit));
    }
    sightings.set(limit, nowMs);
  }
}

export async function limitsOf({ sandboxes }: Services, record: InstanceRecord): Promise<Limit[]> {
  const agent = () => sandboxes.channelTo(record).client;
  return sandboxes.runtimeOf(record).limitsReached(sandboxOf(record), agent);
}

/** The limit that best explains an end, in words that follow "it". A stop need not wait for one. */
export async function causeOfEnd(
  services: Services,
  record: InstanceRecord,
  known?: Limit,
): Promise<string | undefined> {
  const [limit] = known ? [known] : await limitsOf(services, record).catch(() => []);
  return limit && explainLimit(limit, record.instance.resources);
}
