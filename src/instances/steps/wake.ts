// The steps with which a resume and a fork run an instance's paused memory.
import { BaristaError } from "../../core/errors.js";
import { ErrorReason, SnapshotOrigin } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Started } from "../../runtimes/runtime.js";
import type { Run } from "../run.js";
import {
  dropPauseSnapshot,
  hasMemory,
  listSnapshot,
  pauseSnapshotOf,
  pruneAutomatic,
} from "../snapshot-records.js";
import type { Step } from "../verb.js";
import { checkIsolation, coldBoot, pinBundle } from "./boot.js";
import { sealDiskInto } from "./capture.js";
import { restoreMemory } from "./restore.js";

interface Waking {
  requireMemory: boolean;
}

/** Restores the memory, or else prepares for a cold boot. */
export const restore: Step<Waking> = {
  name: "restore",
  run: async (run) => void (await restoreOrGiveUp(run)),
};

export const coldBootInstead: Step = { name: "cold-boot", isPlanned: () => false, run: coldBoot };

export function refused({ reason, message }: BaristaError): BaristaError {
  const advice = "Without requiring memory, the workload boots afresh on the same disk.";
  return new BaristaError(reason, `${message} ${advice}`);
}

export async function restoreOrGiveUp(run: Run<Waking>): Promise<Started | undefined> {
  const refusal = await restoreMemory(run);
  if (!(refusal instanceof BaristaError)) return refusal;
  if (run.request.requireMemory) throw refused(refusal);
  checkIsolation(run);

  await run.services.sandboxes.release(run.record);
  const kept = await setMemoryAside(run);
  const outcome = "the memory was not restored, and the workload gets a cold boot on its disk";
  const where = kept ? ` It is kept in snapshot ${kept}.` : "";
  run.degrade(`${ErrorReason[refusal.reason]}: ${outcome}. ${refusal.message}${where}`);
  pinBundle(run);
  run.replan(coldBootInstead.name);
  return undefined;
}

/** Memory that was refused may restore elsewhere or later, so it is kept with the disk that it needs. */
async function setMemoryAside(run: Run): Promise<string | undefined> {
  const paused = pauseSnapshotOf(run);
  // A working copy has its original, and memory that has run has no disk to go with.
  const isCopy = run.notes.workingCopyId !== "";
  if (!hasMemory(paused) || isCopy || (await run.services.snapshots.isUsed(paused.snapshotId))) {
    run.store((tx) => dropPauseSnapshot(run, tx));
    return undefined;
  }
  const kept = { ...paused, origin: SnapshotOrigin.REFUSED };
  await sealDiskInto(run, kept);
  await listSnapshot(run, kept);
  run.operation.snapshotId = kept.snapshotId;
  run.store((tx) => {
    tx.edit(run.instanceId).pauseSnapshotId = "";
    pruneAutomatic(run, tx, kept.snapshotId);
  });
  return kept.snapshotId;
}
