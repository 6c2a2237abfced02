import { required } from "../../core/required.js";
import {
  type ResumeInstanceRequest,
  type Snapshot,
  SnapshotOrigin,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Run } from "../run.js";
import { dropPauseSnapshot, hasMemory, listSnapshot, pruneAutomatic } from "../snapshot-records.js";
import type { Admission, Step } from "../verb.js";
import { copyAtRest } from "./capture.js";
import { copySnapshotDisk, expandMemory } from "./room.js";

// The steps that a resume by snapshot id takes first. They leave the instance as if it had been
// paused when that snapshot was taken.

const isPlanned = (_: unknown, { draft }: Admission) => draft.notes.workingCopyId !== "";

/** Makes every copy that is needed, and changes nothing. A full disk therefore costs nothing. */
export const stage: Step<ResumeInstanceRequest> = {
  name: "stage",
  isPlanned,
  async run(run) {
    const { snapshots, sandboxes } = run.services;
    const target = targetOf(run);
    const { snapshotId } = target;
    await snapshots.check(snapshotId, "disk", "quick");
    if (run.request.requireMemory) await snapshots.check(snapshotId, "memory", "quick");

    await sandboxes.release(run.record);
    const displaced = await copyAtRest(run, SnapshotOrigin.DISPLACED);
    const { workingCopyId } = run.notes;
    if (hasMemory(target)) await snapshots.copy(snapshotId, workingCopyId, "memory", run.signal);
    await copySnapshotDisk(run, snapshotId, workingCopyId);

    if (run.request.requireMemory) await expandMemory(run, workingCopyId);

    await listSnapshot(run, displaced);
    run.operation.snapshotId = displaced.snapshotId;
    run.store((tx) => {
      // From here on, no failure can pair the old memory with the other disk.
      dropPauseSnapshot(run, tx);
      pruneAutomatic(run, tx, snapshotId);
    });
  },
};

export const rollBack: Step<ResumeInstanceRequest> = {
  name: "roll-back",
  isPlanned,
  run: (run) => takeWorkingCopy(run, targetOf(run), run.notes.workingCopyId),
};

/** Makes the operation's copy of a snapshot the instance's pause. `diskId` has the disk to take. */
export async function takeWorkingCopy(run: Run, original: Snapshot, diskId: string): Promise<void> {
  const { instanceId } = run;
  const snapshotId = run.notes.workingCopyId;
  await run.runtimeSnapshots.takeDisk(instanceId, run.services.snapshots.folder(diskId, "disk"));
  const origin = SnapshotOrigin.PAUSE;
  await listSnapshot(run, { ...original, snapshotId, instanceId, name: "", origin });
  run.store((tx) => {
    const record = tx.edit(instanceId);
    record.pauseSnapshotId = snapshotId;
    record.bundleRef = original.runtimeBundleRef;
    record.incarnation = run.operation.opId;
  });
}

function targetOf({ request, services }: Run<ResumeInstanceRequest>): Snapshot {
  const found = services.journal.read.findSnapshot(request.target.value ?? "");
  return required(found, "the snapshot to resume").snapshot;
}
