import { BaristaError, invalid } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import {
  InstanceState,
  ResumeInstanceRequestSchema,
  SnapshotOrigin,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Run } from "../run.js";
import { dropPauseSnapshot, removeUnlisted, snapshotWithId } from "../snapshot-records.js";
import { letGoOn } from "../steps/capture.js";
import { hasHook, runPostRestoreHook } from "../steps/hooks.js";
import { checkKeys, hasMemoryRun } from "../steps/restore.js";
import { rollBack, stage } from "../steps/rollback.js";
import { coldBootInstead, refused, restore } from "../steps/wake.js";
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
    restore,
    {
      name: "post-restore-hook",
      isPlanned: (_, admission) => hasHook(admission, "postRestore"),
      run: (run) => runPostRestoreHook(run, "resume"),
    },
    coldBootInstead,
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

/** Finds the state that a failed resume has left. Memory that runs is never taken down. */
async function settle(run: Run): Promise<InstanceState> {
  const hasRun = await hasMemoryRun(run);
  if (hasRun && (await run.runtime.isAlive(run.instanceId))) return InstanceState.RUNNING;
  await run.services.sandboxes.release(run.record);
  return run.record.pauseSnapshotId && !hasRun ? InstanceState.PAUSED : InstanceState.STOPPED;
}
