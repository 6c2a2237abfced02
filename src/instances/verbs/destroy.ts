import { create } from "@bufbuild/protobuf";
import { messageOf } from "../../core/errors.js";
import { required } from "../../core/required.js";
import {
  type DestroyInstanceRequest,
  DestroyInstanceRequestSchema,
  ErrorDetailSchema,
  ErrorReason,
  InstanceState,
  SnapshotOrigin,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { idOf } from "../../journal/records.js";
import type { Run } from "../run.js";
import { endOperation } from "../runner.js";
import { forgetSecrets } from "../secrets.js";
import {
  dropPauseSnapshot,
  listSnapshot,
  pauseSnapshotOf,
  removeUnlisted,
} from "../snapshot-records.js";
import { sealDiskInto } from "../steps/capture.js";
import { updateFirewall } from "../steps/provision.js";
import { hasMemoryRun } from "../steps/restore.js";
import { busy, enter } from "../transitions.js";
import { defineVerb } from "../verb.js";

export const destroy = defineVerb({
  kind: "destroy",
  request: DestroyInstanceRequestSchema,

  admit({ instanceId }, { tx, draft }) {
    const record = tx.read.instance(instanceId);
    const open = tx.read.openOperationOn(idOf(record));
    if (open?.operation.kind === "destroy") throw busy(record, open.operation);
    if (open) {
      const message = `Cancelled, because the instance is being destroyed (operation ${draft.operation.opId}).`;
      open.failure = create(ErrorDetailSchema, {
        reason: ErrorReason.CONCURRENT_OPERATION,
        message,
      });
      endOperation(tx, open);
      tx.putOperation(open);
      // What it was writing is now this operation's to remove.
      draft.notes.snapshotId = open.notes.snapshotId;
      draft.notes.workingCopyId = open.notes.workingCopyId;
    }
    draft.operation.instanceId = idOf(record);
    draft.fromState = record.instance.state;
    // DESTROYED is final, and destroying what is already gone succeeds.
    if (draft.fromState !== InstanceState.DESTROYED)
      enter(tx, draft.operation, InstanceState.DESTROYING);
  },

  steps: [
    {
      name: "keep-paused-state",
      isPlanned: ({ keepSnapshots, instanceId }, { tx }) =>
        keepSnapshots && tx.read.instance(instanceId).pauseSnapshotId !== "",
      run: keepPausedState,
    },
    {
      name: "delete-instance",
      async run(run) {
        run.services.sandboxes.closeChannel(run.instanceId);
        await Promise.all([run.runtime.destroy(run.instanceId), updateFirewall(run.services)]);
        await run.services.logs.remove(run.instanceId);
      },
    },
    { name: "delete-snapshots", run: deleteSnapshots },
  ],

  finish(run, tx) {
    const keepsAny = run.request.keepSnapshots && tx.read.newestSnapshotId(run.instanceId) !== "";
    if (!keepsAny) forgetSecrets(run, tx);
    run.afterwards.push(async () => run.runtime.tidy?.());
    const record = tx.edit(run.instanceId);
    record.pauseSnapshotId = "";
    if (record.instance.state !== InstanceState.DESTROYED) {
      enter(tx, run.operation, InstanceState.DESTROYED);
    }
  },

  async undo(run) {
    if (run.stored.fromState === InstanceState.DESTROYED) return;
    run.store((tx) => enter(tx, run.operation, InstanceState.FAILED));
  },
});

/** A pause's snapshot has no disk of its own, and needs one to outlive the instance. */
async function keepPausedState(run: Run): Promise<void> {
  const { sandboxes } = run.services;
  const paused = required(pauseSnapshotOf(run), "the pause's snapshot");
  const hasRun = await hasMemoryRun(run);
  await sandboxes.release(run.record);
  if (!run.runtime.snapshots || hasRun) {
    run.degrade("the paused state could not be kept without the instance");
    return run.store((tx) => dropPauseSnapshot(run, tx));
  }
  const kept = { ...paused, origin: SnapshotOrigin.REQUESTED };
  await sealDiskInto(run, kept);
  await listSnapshot(run, kept);
  run.store((tx) => {
    tx.edit(run.instanceId).pauseSnapshotId = "";
  });
}

async function deleteSnapshots(run: Run<DestroyInstanceRequest>): Promise<void> {
  const { journal, snapshots } = run.services;
  // A sweep gets those that will not go.
  await removeUnlisted(run).catch(() => {});
  if (run.request.keepSnapshots) return;
  for (const { snapshot } of journal.read.snapshots(run.instanceId)) {
    try {
      await snapshots.remove(snapshot.snapshotId);
      run.store((tx) => tx.deleteSnapshot(snapshot.snapshotId));
    } catch (error) {
      run.degrade(`snapshot ${snapshot.snapshotId} could not be deleted: ${messageOf(error)}`);
    }
  }
}
