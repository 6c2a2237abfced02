import {
  DeleteSnapshotRequestSchema,
  ErrorReason,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { findListed, noSnapshot } from "../admission/snapshot-names.js";
import { claim } from "../admission/transitions.js";
import type { SnapshotCatalog } from "../snapshot-catalog.js";
import type { Standbys } from "../standbys.js";
import { defineVerb, type Run } from "../verb.js";

interface Needs {
  catalog: SnapshotCatalog;
  standbys: Standbys;
}

export function deleteSnapshotVerb({ catalog, standbys }: Needs) {
  async function deleteFiles(run: Run): Promise<void> {
    const { snapshotId } = run.notes;
    if (standbys.of(run.target.id)?.snapshotId === snapshotId) await run.target.release();
    await catalog.delete(run, snapshotId);
  }

  return defineVerb({
    kind: "delete_snapshot",
    request: DeleteSnapshotRequestSchema,

    admit({ snapshotId }, admission) {
      const found = findListed(admission.tx.read, snapshotId);
      if (!found) throw noSnapshot(snapshotId, ErrorReason.SNAPSHOT_NOT_FOUND);
      claim(admission, found.snapshot.instanceId);
      admission.draft.notes.snapshotId = found.snapshot.snapshotId;
    },

    steps: [{ name: "delete-files", run: deleteFiles }],

    finish(run, tx) {
      const record = tx.edit(run.target.id);
      if (record.pauseSnapshotId === run.notes.snapshotId) record.pauseSnapshotId = "";
      run.afterwards.push(async () => run.target.runtime.tidy?.());
      catalog.eraseAfterwards(run);
    },
  });
}
