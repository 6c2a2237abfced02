import { BaristaError } from "../core/errors.js";
import { ErrorReason, EventType, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Admission } from "../instances/verb.js";
import { pause, resume } from "../instances/verbs/index.js";
import { idOf } from "../journal/records.js";
import { type Context, degrade, repeat, TICK_MS } from "./repeat.js";

const NEARLY_FULL_BYTES = 16 << 20;
/** Room that lasts for less than this is not worth a resume. */
const CALM_MS = 10_000;

/**
 * Keeps the disk's reserve in line with what runs. If the disk fills up all the same, guests' writes
 * wait in memory. The instances are then paused into the reserve, which makes those writes safe from a
 * power cut, and are resumed once there is room. So are those that were `leftPaused` at the node's start.
 */
export function watchDiskSpace(context: Context, leftPaused: Promise<string[]>): Promise<void> {
  const { services, engine } = context;
  const { capacity, journal, sandboxes, clock } = services;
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
    await engine.submit(pause, { instanceId }, { trigger });
    tried.add(instanceId);
    toResume.add(instanceId);
  }

  async function reportWait(instanceId: string): Promise<void> {
    tried.add(instanceId);
    const message =
      "the node's disk is full and has no reserve, so writes wait until there is room";
    await degrade(services, instanceId, message);
  }

  async function resumeOne(value: string): Promise<void> {
    // The mark is gone if the pause failed, or if the instance has run since.
    if (journal.read.instance(value).resumeAtStart) {
      const trigger = ({ draft }: Admission) => {
        draft.notes.trigger = "the room on the disk";
      };
      try {
        await engine.submit(resume, { target: { case: "instanceId", value } }, { trigger });
      } catch (error) {
        if (BaristaError.from(error).reason === ErrorReason.RESOURCES_EXHAUSTED) return;
        throw error;
      }
    }
    toResume.delete(value);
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
  return repeat(context, "disk space", TICK_MS, async () => {
    const adjusted = await Promise.allSettled([capacity.adjustReserve()]);
    const outcomes = [...adjusted, ...(await Promise.allSettled(dueWork()))];
    for (const outcome of outcomes) if (outcome.status === "rejected") throw outcome.reason;
  });
}
