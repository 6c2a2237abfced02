import type { Background } from "../core/background.js";
import { SECOND_MS } from "../core/background.js";
import { BaristaError } from "../core/errors.js";
import type { Admission } from "../engine/verb.js";
import { ErrorReason, EventType, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Capacity } from "../instances/admission/capacity.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import type { Lifecycle } from "../instances/verbs/index.js";
import type { Journal } from "../journal/journal.js";
import { idOf } from "../journal/records.js";
import { resumeMarked } from "../sleep/drain.js";

const NEARLY_FULL_BYTES = 16 << 20;
/** Room that lasts for less than this is not worth a resume. */
const CALM_MS = 10_000;

interface Needs extends Lifecycle {
  journal: Journal;
  capacity: Capacity;
  sandboxes: Sandboxes;
}

/**
 * Keeps the disk's reserve in line with what runs. If the disk fills up all the same, guests' writes
 * wait in memory. The instances are then paused into the reserve, which makes those writes safe from a
 * power cut, and are resumed once there is room. So are those that were `leftPaused` at the node's start.
 */
export function watchDiskSpace(
  needs: Needs,
  background: Background,
  leftPaused: Promise<string[]>,
): Promise<void> {
  const { engine, verbs, capacity, journal, sandboxes } = needs;
  const { clock } = background;
  /** A pause that fails is not tried again until there has been room in between. */
  const tried = new Set<string>();
  const toResume = new Set<string>();
  let lastFullMs = 0;
  void leftPaused.then((ids) => {
    for (const id of ids) toResume.add(id);
  });

  async function pauseOne(instanceId: string): Promise<void> {
    const trigger = ({ tx, draft }: Admission) => {
      draft.notes.trigger = "the full disk";
      const message = "the node's disk is full, so the instance is paused until there is room";
      draft.operation.degraded = message;
      tx.edit(instanceId).resumeAtStart = true;
      tx.emit({ type: EventType.DEGRADATION, instanceId, opId: draft.operation.opId, message });
    };
    await engine.submit(verbs.pause, { instanceId }, { trigger });
    tried.add(instanceId);
    toResume.add(instanceId);
  }

  async function reportWait(instanceId: string): Promise<void> {
    tried.add(instanceId);
    const message =
      "the node's disk is full and has no reserve, so writes wait until there is room";
    await journal.degrade(instanceId, message);
  }

  async function resumeOne(instanceId: string): Promise<void> {
    if (journal.read.openOperationOn(instanceId)) return;
    try {
      await resumeMarked(needs, instanceId, "the room on the disk");
      toResume.delete(instanceId);
    } catch (error) {
      const { reason } = BaristaError.from(error);
      if (reason !== ErrorReason.RESOURCES_EXHAUSTED && reason !== ErrorReason.NODE_DRAINING)
        throw error;
    }
  }

  function dueWork(): Promise<unknown>[] {
    const { freeBytes, reservedBytes } = capacity.reserve.space();
    if (freeBytes >= NEARLY_FULL_BYTES) {
      tried.clear();
      const isCalm = clock.now() - lastFullMs >= CALM_MS && !capacity.isDrained;
      return isCalm ? [...toResume].map(resumeOne) : [];
    }
    lastFullMs = clock.now();
    const protect = reservedBytes > 0 ? pauseOne : reportWait;
    return journal.read
      .instances([InstanceState.RUNNING])
      .filter((record) => !tried.has(idOf(record)))
      .map(async (record) => sandboxes.runtimeOf(record).snapshots && protect(idOf(record)));
  }

  // No failure keeps the rest from being done. The first is logged, and all are tried again.
  return background.repeat("disk space", SECOND_MS, async () => {
    const adjusted = await Promise.allSettled([capacity.adjustReserve()]);
    const outcomes = [...adjusted, ...(await Promise.allSettled(dueWork()))];
    for (const outcome of outcomes) if (outcome.status === "rejected") throw outcome.reason;
  });
}
