import { create } from "@bufbuild/protobuf";
import { BaristaError, invalid } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import { SnapshotRecordSchema } from "../../gen/barista/journal/v1/journal_pb.js";
import {
  ErrorReason,
  InstanceState,
  type PauseInstanceRequest,
  PauseInstanceRequestSchema,
  SnapshotKind,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { asSnapshotRecord } from "../../journal/records.js";
import { abandonCapture, describeSnapshot } from "../capture.js";
import { runPreSnapshotHook } from "../hooks.js";
import type { Run } from "../run.js";
import { sandboxOf } from "../sandboxes.js";
import { endWorkload } from "../shutdown.js";
import { begin, enter } from "../transitions.js";
import { defineVerb } from "../verb.js";

const DISK_ONLY_GRACE_MS = 2000;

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

  steps: [
    { name: "quiesce", run: runPreSnapshotHook },
    { name: "save", run: save },
    { name: "release", run: release },
  ],
  pointOfNoReturn: "save",

  finish: (run, tx) => enter(tx, run.operation, InstanceState.PAUSED),

  async undo(run, error) {
    if (!run.record.pauseSnapshotId) return abandonCapture(run, error, "failed-pause");
    // The image is safe, and a resume or a sweep will release the frozen sandbox.
    run.store((tx) => enter(tx, run.operation, InstanceState.PAUSED));
  },
});

function keepsMemory({ request, runtime }: Run<PauseInstanceRequest>): boolean {
  return request.keepMemory !== false && runtime.capabilities.memorySnapshot;
}

async function save(run: Run<PauseInstanceRequest>): Promise<void> {
  const { snapshots, sandboxes } = run.services;
  const kind = keepsMemory(run) ? SnapshotKind.MEMORY_AND_DISK : SnapshotKind.DISK_ONLY;
  const snapshot = describeSnapshot(run, kind);
  const { snapshotId } = snapshot;

  const folder = await snapshots.begin(snapshotId);
  if (keepsMemory(run)) {
    sandboxes.closeChannel(run.instanceId);
    run.operation.frozeWorkload = true;
    await run.runtime.save(sandboxOf(run.record), folder, run.signal);
  } else if (run.request.keepMemory !== false) {
    run.degrade(`the ${run.runtime.name} runtime cannot keep memory, so only the disk was kept`);
  }
  await snapshots.seal(snapshot);

  run.operation.snapshotId = snapshotId;
  run.store((tx) => {
    tx.putSnapshot(asSnapshotRecord(create(SnapshotRecordSchema, { snapshot })));
    const record = tx.edit(run.instanceId);
    record.pauseSnapshotId = snapshotId;
    record.instance.latestSnapshotId = snapshotId;
  });
}

async function release(run: Run<PauseInstanceRequest>): Promise<void> {
  if (!keepsMemory(run)) await endWorkload(run, DISK_ONLY_GRACE_MS);
  await run.services.sandboxes.release(run.record);
}
