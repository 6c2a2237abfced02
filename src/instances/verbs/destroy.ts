import { messageOf } from "../../core/errors.js";
import { required } from "../../core/required.js";
import { RESTING_STATES } from "../../core/states.js";
import type { DestroyInstanceRequest } from "../../gen/barista/node/v1alpha1/node_pb.js";
import {
  DestroyInstanceRequestSchema,
  InstanceState,
  SnapshotOrigin,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { idOf, wipeSecrets } from "../../journal/records.js";
import type { LogStore } from "../../logs/log-store.js";
import type { Addresses } from "../addresses.js";
import { claim, enter } from "../admission/transitions.js";
import type { SnapshotCatalog } from "../snapshot-catalog.js";
import type { Capturer } from "../steps/capture.js";
import type { Restorer } from "../steps/restore.js";
import type { Run } from "../verb.js";
import { defineVerb } from "../verb.js";

interface Needs {
  addresses: Addresses;
  catalog: SnapshotCatalog;
  capturer: Capturer;
  restorer: Restorer;
  logs: Pick<LogStore, "remove">;
}

export function destroyVerb({ addresses, catalog, capturer, restorer, logs }: Needs) {
  async function keepPausedState(run: Run): Promise<void> {
    const { target } = run;
    const pause = required(target.pause, "the pause's snapshot");
    const hasRun = await restorer.hasMemoryRun(run);
    await target.release();
    if (target.runtime.snapshots && !hasRun)
      return capturer.keepPause(run, pause, SnapshotOrigin.REQUESTED);
    run.degrade("the paused state could not be kept without the instance");
    run.store((tx) => catalog.dropPause(run, tx));
  }

  async function deleteInstance({ target }: Run): Promise<void> {
    await Promise.all([target.destroy(), addresses.updateFirewall()]);
    await logs.remove(target.id);
  }

  async function deleteSnapshots(run: Run<DestroyInstanceRequest>): Promise<void> {
    // A sweep gets those that will not go.
    await catalog.removeLeftovers(run).catch(() => {});
    if (run.request.keepSnapshots) return;
    for (const { snapshotId } of catalog.listOf(run.target.id)) {
      await catalog
        .delete(run, snapshotId)
        .catch((error) =>
          run.degrade(`snapshot ${snapshotId} could not be deleted: ${messageOf(error)}`),
        );
    }
  }

  return defineVerb({
    kind: "destroy",
    request: DestroyInstanceRequestSchema,

    admit({ instanceId }, admission) {
      const { tx, draft } = admission;
      const record = tx.read.instance(instanceId);
      // Only another destroy is waited for.
      if (tx.read.openOperationOn(idOf(record))?.operation.kind === "destroy")
        claim(admission, instanceId);
      const message = `Cancelled, because the instance is being destroyed (operation ${draft.operation.opId}).`;
      // What a cancelled operation was writing or holding is now this one's to let go of.
      const {
        snapshotId = "",
        workingCopyId = "",
        sourceSnapshotId = "",
      } = admission.takeOver(idOf(record), message)?.notes ?? {};
      Object.assign(draft.notes, { snapshotId, workingCopyId, sourceSnapshotId });
      draft.fromState = record.instance.state;
      draft.notes.stopReason = record.instance.stopReason;
      // DESTROYED is final, and destroying what is already gone succeeds.
      if (draft.fromState !== InstanceState.DESTROYED) enter(tx, draft, InstanceState.DESTROYING);
    },

    steps: [
      {
        name: "keep-paused-state",
        isPlanned: ({ keepSnapshots, instanceId }, { tx }) =>
          keepSnapshots && tx.read.instance(instanceId).pauseSnapshotId !== "",
        run: keepPausedState,
      },
      { name: "delete-instance", run: deleteInstance },
      { name: "delete-snapshots", run: deleteSnapshots },
    ],

    finish(run, tx) {
      const record = tx.edit(run.target.id);
      record.pauseSnapshotId = "";
      record.isOffloaded = false;
      wipeSecrets(record);
      catalog.release(run, tx, run.notes.sourceSnapshotId);
      catalog.eraseAfterwards(run);
      run.afterwards.push(async () => run.target.runtime.tidy?.());
      if (record.instance.state !== InstanceState.DESTROYED)
        enter(tx, run.stored, InstanceState.DESTROYED);
    },

    async undo(run) {
      const { stored, notes } = run;
      if (stored.fromState === InstanceState.DESTROYED) return;
      if (!notes.isUntouched || !RESTING_STATES.includes(stored.fromState))
        return run.store((tx) => enter(tx, stored, InstanceState.FAILED));
      run.store((tx) => enter(tx, stored, stored.fromState, notes.stopReason));
      // An instance that is being destroyed has no openings.
      run.beforeNext.push(() => addresses.updateFirewall());
    },
  });
}
