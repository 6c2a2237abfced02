import { allEnded } from "../../core/all-ended.js";
import { BaristaError, invalid, messageOf } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import { milestone } from "../../core/milestones.js";
import {
  ErrorReason,
  InstanceState,
  type PauseInstanceRequest,
  PauseInstanceRequestSchema,
  SnapshotKind,
  SnapshotOrigin,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Run } from "../run.js";
import { describeSnapshot, listSnapshot } from "../snapshot-records.js";
import { abandonCapture, saveMemory } from "../steps/capture.js";
import { flushGuest } from "../steps/guest-kernel.js";
import { quiesce } from "../steps/hooks.js";
import { collectLogs, endWorkload, release as releaseUnsaved } from "../steps/shutdown.js";
import { begin, enter } from "../transitions.js";
import { defineVerb } from "../verb.js";

const DISK_ONLY_GRACE_MS = 2000;
/** From the save to the release. A node that restarts in between takes every checksum at once. */
const checksumLater = new WeakMap<Run, string | undefined>();

export const pause = defineVerb({
  kind: "pause",
  request: PauseInstanceRequestSchema,

  admit({ instanceId, keepMemory, requireMemory }, admission) {
    if (requireMemory && keepMemory === false) {
      throw invalid("A pause cannot both require memory and keep only the disk. Choose one.");
    }
    const runtime = admission.services.sandboxes.runtimeOf(begin(admission, instanceId, "pause"));
    if (requireMemory && !runtime.capabilities.memorySnapshot) {
      const message = `The ${runtime.name} runtime cannot keep memory. Pause without requiring it, to keep the disk.`;
      throw new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
    }
    admission.draft.notes.snapshotId = newId();
  },

  steps: [quiesce, { name: "save", run: save }, { name: "release", run: release }],
  pointOfNoReturn: "save",

  finish: (run, tx) => enter(tx, run.operation, InstanceState.PAUSED),

  async undo(run, error) {
    if (run.operation.currentStep !== "release") return abandonCapture(run, error, "failed-pause");
    // Saved memory is safe, and a resume or a sweep will release the frozen sandbox. A sandbox that
    // was not frozen may still be running.
    const state = keepsMemory(run) ? InstanceState.PAUSED : InstanceState.FAILED;
    run.store((tx) => enter(tx, run.operation, state));
  },
});

function keepsMemory({ request, runtime }: Run<PauseInstanceRequest>): boolean {
  return request.keepMemory !== false && runtime.capabilities.memorySnapshot;
}

async function save(run: Run<PauseInstanceRequest>): Promise<void> {
  const { snapshots, capacity } = run.services;
  const kind = keepsMemory(run) ? SnapshotKind.MEMORY_AND_DISK : SnapshotKind.DISK_ONLY;
  const snapshot = describeSnapshot(run, kind, SnapshotOrigin.PAUSE);
  if (keepsMemory(run)) {
    // A reserve that cannot be adjusted is reported elsewhere, and the save may well fit without it.
    await Promise.all([
      capacity.adjustReserve().catch(() => {}),
      collectLogs(run),
      flushGuest(run, "save"),
    ]);
    checksumLater.set(run, (await saveMemory(run, "pause")).checksumLater);
    await snapshots.seal(snapshot, "memory");
    milestone("The memory is synced");
  } else if (run.request.keepMemory !== false) {
    run.degrade(`the ${run.runtime.name} runtime cannot keep memory, so only the disk was kept`);
  }
  await listSnapshot(run, snapshot);
  run.operation.snapshotId = snapshot.snapshotId;
  run.store((tx) => {
    tx.edit(run.instanceId).pauseSnapshotId = snapshot.snapshotId;
  });
}

async function release(run: Run<PauseInstanceRequest>): Promise<void> {
  const { sandboxes, snapshots } = run.services;
  if (keepsMemory(run)) {
    // Ending a sandbox is mostly waiting, which leaves time to read its memory.
    const summing = snapshots
      .addChecksums(run.notes.snapshotId, checksumLater.get(run))
      .catch((error) => run.degrade(`the memory is kept without a checksum: ${messageOf(error)}`));
    return allEnded([sandboxes.release(run.record), summing]);
  }
  await endWorkload(run, DISK_ONLY_GRACE_MS);
  await releaseUnsaved.run(run);
}
