import { EventType, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { idOf } from "../journal/records.js";
import type { Admission } from "../operations/verb.js";
import { pause } from "../operations/verbs/index.js";
import { type Context, repeat, TICK_MS } from "./repeat.js";

const NEARLY_FULL_BYTES = 16 << 20;

/**
 * Keeps the disk's reserve in line with what runs. If the disk fills up all the same, a running
 * guest would lose its writes, so the instances are paused into the reserve while they still can be.
 */
export function watchDiskSpace(context: Context): Promise<void> {
  const { services, engine } = context;
  const { capacity, journal, sandboxes } = services;
  /** A pause that fails is not tried again until there has been room in between. */
  const paused = new Set<string>();

  function trigger({ tx, draft }: Admission, instanceId: string): void {
    draft.notes.trigger = "the full disk";
    const message = "the node's disk is full, so the instance is paused before it loses a write";
    draft.operation.degraded = message;
    tx.emit({ type: EventType.DEGRADATION, instanceId, opId: draft.operation.opId, message });
  }

  return repeat(context, "disk space", TICK_MS, async () => {
    await capacity.adjustReserve();
    const { freeBytes, reservedBytes } = capacity.reserve.space();
    if (freeBytes >= NEARLY_FULL_BYTES) return paused.clear();
    if (reservedBytes === 0) return;
    for (const record of journal.read.instances([InstanceState.RUNNING])) {
      const instanceId = idOf(record);
      if (paused.has(instanceId) || !sandboxes.runtimeOf(record).snapshots) continue;
      await engine.submit(pause, { instanceId }, { trigger: (it) => trigger(it, instanceId) });
      paused.add(instanceId);
    }
  });
}
