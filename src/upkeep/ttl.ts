import { isUp } from "../core/states.js";
import { leasedUntilMs } from "../instances/leases.js";
import type { Services } from "../instances/services.js";
import type { Admission } from "../instances/verb.js";
import type { Queries } from "../journal/queries.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import { Expiry, WARNING_LEAD_MS } from "./expiry.js";
import { type Context, repeat, TICK_MS } from "./repeat.js";

/** When the TTL ends if the instance is not used again. Only one that runs with a TTL has such a time. */
export function ttlDeadlineMs({ activity }: Services, record: InstanceRecord): number | undefined {
  const { state, policy, ready } = record.instance;
  if (!isUp(state) || !policy?.ttlSeconds) return undefined;
  const idleEndMs = activity.ttlDeadlineMs(idOf(record), policy.ttlSeconds, ready);
  return Math.max(idleEndMs, leasedUntilMs(record));
}

/** Applies the TTL of one instance, and its workload's idle declarations, for as long as it runs. */
export function enforceTtl(context: Context, instanceId: string): Promise<void> {
  const { services, signal } = context;
  const expiry = new Expiry(context, "the TTL");
  const idleness = new Expiry(context, "the idle declaration");
  function isIdle(record: InstanceRecord): boolean {
    const { activity, clock } = services;
    const startupEndMs = activity.startupEndMs(instanceId, record.instance.ready);
    const heldUntilMs = Math.max(startupEndMs, leasedUntilMs(record));
    return activity.isIdle(instanceId) && heldUntilMs <= clock.now();
  }

  function look(read: Queries) {
    const record = read.instance(instanceId);
    const { ttlSeconds = 0n, ttlAction = 0 } = record.instance.policy ?? {};
    const leftMs = (ttlDeadlineMs(services, record) ?? Infinity) - services.clock.now();
    const leadMs = Math.min(WARNING_LEAD_MS, Number(ttlSeconds) * 250);
    return { record, ttlAction, leftMs, leadMs };
  }

  return repeat(context, "TTL", TICK_MS, async () => {
    const { record, ttlAction, leftMs, leadMs } = look(services.journal.read);
    const { idleAction } = record.instance.spec;
    // This look is taken in any case, so that the first readiness is noted before a TTL is set.
    if (isIdle(record) && idleAction !== undefined) {
      const take = ({ tx }: Admission) => !signal.aborted && isIdle(tx.read.instance(instanceId));
      await idleness.act(record, idleAction, take);
      signal.throwIfAborted();
    }
    if (leftMs > leadMs) {
      expiry.recede();
      return Math.min(leftMs - leadMs, TICK_MS);
    }
    await expiry.warn(record, ttlAction, leftMs);
    if (leftMs > 0) return Math.min(leftMs, TICK_MS);
    // Activity, or a change of policy, between this look and the admission wins.
    await expiry.act(record, ttlAction, ({ tx }) => {
      const now = look(tx.read);
      return !signal.aborted && now.leftMs <= 0 && now.ttlAction === ttlAction;
    });
    return TICK_MS;
  });
}
