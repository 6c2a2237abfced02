import { create } from "@bufbuild/protobuf";
import { messageOf } from "../../core/errors.js";
import {
  DestroyInstanceRequestSchema,
  ErrorDetailSchema,
  ErrorReason,
  InstanceState,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { idOf } from "../../journal/records.js";
import { updateFirewall } from "../prepare.js";
import type { Run } from "../run.js";
import { endOperation } from "../runner.js";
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
    }
    draft.operation.instanceId = idOf(record);
    draft.fromState = record.instance.state;
    // DESTROYED is final, and destroying what is already gone succeeds.
    if (draft.fromState !== InstanceState.DESTROYED)
      enter(tx, draft.operation, InstanceState.DESTROYING);
  },

  steps: [
    {
      name: "delete-instance",
      async run(run) {
        run.services.sandboxes.closeChannel(run.instanceId);
        await Promise.all([run.runtime.destroy(run.instanceId), updateFirewall(run.services)]);
      },
    },
    { name: "delete-snapshots", run: deleteSnapshots },
  ],

  finish(run, tx) {
    const record = tx.edit(run.instanceId);
    const { spec, state } = record.instance;
    record.bootstrap = undefined;
    record.pauseSnapshotId = "";
    record.instance.latestSnapshotId = "";
    if (spec.process) spec.process.env = {};
    if (state !== InstanceState.DESTROYED) enter(tx, run.operation, InstanceState.DESTROYED);
  },

  async undo(run) {
    run.store((tx) => enter(tx, run.operation, InstanceState.FAILED));
  },
});

async function deleteSnapshots(run: Run): Promise<void> {
  const { journal, snapshots } = run.services;
  for (const { snapshot } of journal.read.snapshots(run.instanceId)) {
    try {
      await snapshots.remove(snapshot.snapshotId);
      run.store((tx) => tx.deleteSnapshot(snapshot.snapshotId));
    } catch (error) {
      run.degrade(`snapshot ${snapshot.snapshotId} could not be deleted: ${messageOf(error)}`);
    }
  }
}
