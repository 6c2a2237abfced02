import { notFound } from "../../core/errors.js";
import {
  DeleteSnapshotRequestSchema,
  InstanceState,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { forgetSecrets } from "../secrets.js";
import { claim } from "../transitions.js";
import { defineVerb } from "../verb.js";

export const deleteSnapshot = defineVerb({
  kind: "delete_snapshot",
  request: DeleteSnapshotRequestSchema,

  admit({ snapshotId }, admission) {
    const found = admission.tx.read.findSnapshot(snapshotId);
    if (!found)
      throw notFound(`There is no snapshot "${snapshotId}". "barista snapshots" lists them.`);
    claim(admission, found.snapshot.instanceId);
    admission.draft.notes.snapshotId = found.snapshot.snapshotId;
  },

  // The files go before the record, so that a snapshot that will not go stays listed.
  steps: [
    { name: "delete-files", run: (run) => run.services.snapshots.remove(run.notes.snapshotId) },
  ],

  finish(run, tx) {
    const { snapshotId } = run.notes;
    const record = tx.edit(run.instanceId);
    tx.deleteSnapshot(snapshotId);
    run.afterwards.push(async () => run.runtime.tidy?.());
    if (record.pauseSnapshotId === snapshotId) record.pauseSnapshotId = "";
    const wasLast = tx.read.snapshots(run.instanceId).length === 1;
    if (wasLast && record.instance.state === InstanceState.DESTROYED) forgetSecrets(run, tx);
  },

  async undo() {},
});
