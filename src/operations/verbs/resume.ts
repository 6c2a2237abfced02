import { Code } from "@connectrpc/connect";
import { BaristaError, invalid } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import {
  ErrorReason,
  InstanceState,
  type ResumeInstanceRequest,
  ResumeInstanceRequestSchema,
  type Snapshot,
  SnapshotOrigin,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Queries } from "../../journal/queries.js";
import { checkIsolation, coldBoot, pinBundle } from "../boot.js";
import { letGoOn, sealDiskInto } from "../capture.js";
import { hasHook, runPostRestoreHook } from "../hooks.js";
import { checkKeys, restoreMemory } from "../restore.js";
import { rollBack, stage } from "../rollback.js";
import type { Run } from "../run.js";
import {
  dropPauseSnapshot,
  hasMemory,
  listSnapshot,
  pauseSnapshotOf,
  pruneAutomatic,
  removeUnlisted,
} from "../snapshot-records.js";
import { begin, enter } from "../transitions.js";
import { defineVerb } from "../verb.js";

export const resume = defineVerb({
  kind: "resume",
  request: ResumeInstanceRequestSchema,

  admit({ target, requireMemory }, admission) {
    const { tx, draft, services } = admission;
    if (!target.value) throw invalid("Name the instance or the snapshot to resume.");
    const named = target.case === "snapshotId" ? snapshotWithId(tx.read, target.value) : undefined;
    const idOrName = named?.instanceId ?? target.value;
    const rollsBack = named && named.origin !== SnapshotOrigin.PAUSE;
    if (rollsBack) {
      draft.notes.snapshotId = newId();
      draft.notes.workingCopyId = newId();
      draft.notes.stopReason = tx.read.instance(idOrName).instance.stopReason;
    }
    const record = begin(admission, idOrName, rollsBack ? "roll back" : "resume");
    if (!requireMemory) return;
    try {
      checkKeys(services, record, named ?? tx.read.findSnapshot(record.pauseSnapshotId)?.snapshot);
    } catch (error) {
      throw refused(BaristaError.from(error));
    }
  },

  steps: [
    stage,
    rollBack,
    { name: "restore", run: restore },
    {
      name: "post-restore-hook",
      isPlanned: (_, admission) => hasHook(admission, "postRestore"),
      run: (run) => runPostRestoreHook(run, "resume"),
    },
    { name: "cold-boot", isPlanned: () => false, run: coldBoot },
  ],
  pointOfNoReturn: "stage",

  finish(run, tx) {
    dropPauseSnapshot(run, tx);
    enter(tx, run.operation, InstanceState.RUNNING);
  },

  async undo(run, error) {
    const { operation, notes, stored } = run;
    const isUnchanged = operation.currentStep === stage.name;
    // This comes first, so that it is said even if the cleaning up fails.
    if (isUnchanged) operation.snapshotId = "";
    else if (notes.workingCopyId) {
      run.degrade(`the state before the rollback is in snapshot ${notes.snapshotId}`);
    }
    await removeUnlisted(run);
    if (isUnchanged) {
      return run.store((tx) => enter(tx, operation, stored.fromState, notes.stopReason));
    }
    const state = await settle(run);
    if (state === InstanceState.RUNNING) await letGoOn(run, "resume");
    const stopReason = state === InstanceState.STOPPED ? { detail: error.message } : undefined;
    run.store((tx) => {
      if (state !== InstanceState.PAUSED) dropPauseSnapshot(run, tx);
      enter(tx, operation, state, stopReason);
    });
  },
});

function snapshotWithId(read: Queries, snapshotId: string): Snapshot {
  const found = read.findSnapshot(snapshotId);
  if (found) return found.snapshot;
  const message = `There is no snapshot "${snapshotId}". "barista snapshots" lists them.`;
  throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message, { code: Code.NotFound });
}

function refused({ reason, message }: BaristaError): BaristaError {
  const advice = "Resume without requiring memory to boot afresh on the same disk.";
  return new BaristaError(reason, `${message} ${advice}`);
}

/** Restores the memory, or else prepares for a cold boot. */
async function restore(run: Run<ResumeInstanceRequest>): Promise<void> {
  const refusal = await restoreMemory(run);
  if (!refusal) return;
  if (run.request.requireMemory) throw refused(refusal);
  checkIsolation(run);

  await run.services.sandboxes.release(run.record);
  const kept = await setMemoryAside(run);
  const outcome = "the memory was not restored, and the workload gets a cold boot on its disk";
  const where = kept ? ` It is kept in snapshot ${kept}.` : "";
  run.degrade(`${ErrorReason[refusal.reason]}: ${outcome}. ${refusal.message}${where}`);
  pinBundle(run);
  run.replan("cold-boot");
}

/** Memory that was refused may restore elsewhere or later, so it is kept with the disk that it needs. */
async function setMemoryAside(run: Run): Promise<string | undefined> {
  const paused = pauseSnapshotOf(run);
  // A rollback's copy has its original, and memory that has run has no disk to go with.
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

/** Finds the state that a failed resume has left. Memory that runs is never taken down. */
async function settle(run: Run): Promise<InstanceState> {
  const { snapshots, sandboxes } = run.services;
  const { pauseSnapshotId } = run.record;
  const isUsed = () => snapshots.isUsed(pauseSnapshotId);
  if ((await isUsed()) && (await run.runtime.isAlive(run.instanceId))) return InstanceState.RUNNING;
  await sandboxes.release(run.record);
  return pauseSnapshotId && !(await isUsed()) ? InstanceState.PAUSED : InstanceState.STOPPED;
}
