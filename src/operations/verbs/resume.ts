import { BaristaError, invalid } from "../../core/errors.js";
import {
  ErrorReason,
  InstanceState,
  type ResumeInstanceRequest,
  ResumeInstanceRequestSchema,
  SnapshotKind,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Transaction } from "../../journal/transaction.js";
import { coldBoot } from "../boot.js";
import { runPostRestoreHook } from "../hooks.js";
import { runRestoreDuties } from "../restore.js";
import type { Run } from "../run.js";
import { sandboxOf } from "../sandboxes.js";
import { begin, enter } from "../transitions.js";
import { defineVerb } from "../verb.js";

export const resume = defineVerb({
  kind: "resume",
  request: ResumeInstanceRequestSchema,

  admit({ target }, admission) {
    if (target.case !== "instanceId") throw invalid("Name the instance to resume.");
    begin(admission, target.value, "resume");
  },

  steps: [
    { name: "restore", run: restore },
    {
      name: "post-restore-hook",
      async run(run) {
        if (!run.notes.coldBoot) await runPostRestoreHook(run, "resume");
      },
    },
  ],

  finish(run, tx) {
    dropPauseSnapshot(run, tx);
    enter(tx, run.operation, InstanceState.RUNNING);
  },

  async undo(run, error) {
    const { sandboxes, snapshots } = run.services;
    await sandboxes.release(run.record);
    if (!(await snapshots.isUsed(run.record.pauseSnapshotId))) {
      return run.store((tx) => enter(tx, run.operation, InstanceState.PAUSED));
    }
    run.store((tx) => {
      dropPauseSnapshot(run, tx);
      enter(tx, run.operation, InstanceState.STOPPED, { detail: error.message });
    });
  },
});

async function restore(run: Run<ResumeInstanceRequest>): Promise<void> {
  const { snapshots, journal } = run.services;
  const { pauseSnapshotId } = run.record;
  if (journal.read.findSnapshot(pauseSnapshotId)?.snapshot.kind !== SnapshotKind.MEMORY_AND_DISK) {
    if (run.request.requireMemory) {
      throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, "The pause kept only the disk.");
    }
    run.notes.coldBoot = true;
    run.degrade("the pause kept only the disk, so the workload was booted afresh");
    return coldBoot(run);
  }
  await snapshots.check(pauseSnapshotId, "quick");
  await run.runtime.restore(sandboxOf(run.record), snapshots.folder(pauseSnapshotId), run.signal);
  await runRestoreDuties(run);
}

/** The disk moves on from here, so the memory that went with it is of no more use. */
function dropPauseSnapshot(run: Run, tx: Transaction): void {
  const record = tx.edit(run.instanceId);
  const { pauseSnapshotId } = record;
  record.pauseSnapshotId = "";
  record.instance.latestSnapshotId = "";
  tx.deleteSnapshot(pauseSnapshotId);
  run.afterwards.push(() => run.services.snapshots.remove(pauseSnapshotId));
}
