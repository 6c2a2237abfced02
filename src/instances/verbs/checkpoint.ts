import type { MessageShape } from "@bufbuild/protobuf";
import { BaristaError } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import { CaptureForForkRequestSchema } from "../../gen/barista/journal/v1/journal_pb.js";
import {
  CheckpointInstanceRequestSchema,
  CreateSnapshotRequestSchema,
  ErrorReason,
  InstanceState,
  SnapshotKind,
  SnapshotOrigin,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { idOf } from "../../journal/records.js";
import { checkName } from "../admission/spec-checks.js";
import type { Run } from "../run.js";
import {
  describeSnapshot,
  hasMemory,
  listSnapshot,
  pauseSnapshotOf,
  pruneAutomatic,
  removeUnlisted,
} from "../snapshot-records.js";
import { abandonCapture, copyAtRest, copyDiskTo, saveMemory } from "../steps/capture.js";
import { flushGuest, thaw } from "../steps/guest-kernel.js";
import {
  hasHook,
  isWorkloadsOwn,
  quiesce,
  runPostRestoreHook,
  wasRunning,
} from "../steps/hooks.js";
import { withRoomForCopy } from "../steps/room.js";
import { begin, claim, enter } from "../transitions.js";
import { type Admission, defineVerb, type Verb } from "../verb.js";

// Checkpoint and CreateSnapshot are one operation. The second may give a name, and takes a paused
// instance too. So does the capture for a fork, whose snapshot is the fork's and is never listed.

type Schema =
  | typeof CheckpointInstanceRequestSchema
  | typeof CreateSnapshotRequestSchema
  | typeof CaptureForForkRequestSchema;
type Request = MessageShape<Schema>;

const capturing = {
  steps: [
    quiesce,
    { name: "capture", isPlanned: (_, admission) => wasRunning(admission), run: capture },
    {
      name: "post-restore-hook",
      isPlanned: (_, admission) => wasRunning(admission) && hasHook(admission, "postRestore"),
      run: (run) => runPostRestoreHook(run, "checkpoint"),
    },
    { name: "seal", run: seal },
  ],
  pointOfNoReturn: "seal",

  finish(run, tx) {
    if (isLive(run)) enter(tx, run.operation, InstanceState.RUNNING);
  },

  async undo(run, error) {
    if (isLive(run)) return abandonCapture(run, error, "failed-checkpoint");
    run.operation.snapshotId = "";
    await removeUnlisted(run).catch(() => {});
  },
} satisfies Omit<Verb<Schema>, "kind" | "request" | "admit">;

export const checkpoint = defineVerb({
  kind: "checkpoint",
  request: CheckpointInstanceRequestSchema,
  admit: ({ instanceId }, admission) => admit(admission, instanceId, true),
  ...capturing,
});

export const createSnapshot = defineVerb({
  kind: "create_snapshot",
  request: CreateSnapshotRequestSchema,
  admit(request, admission) {
    const { read } = admission.tx;
    const name = nameIn(request);
    if (name) checkName(name, "a snapshot");
    const record = read.instance(request.instanceId);
    admit(admission, idOf(record), record.instance.state !== InstanceState.PAUSED);
    const namesake = name && read.snapshots(idOf(record)).find((it) => it.snapshot.name === name);
    if (!namesake) return;
    const message = `The name "${name}" belongs to snapshot ${namesake.snapshot.snapshotId}. Delete it, or choose another name.`;
    throw new BaristaError(ErrorReason.SNAPSHOT_NAME_CONFLICT, message);
  },
  ...capturing,
});

export const captureForFork = defineVerb({
  kind: "capture_for_fork",
  request: CaptureForForkRequestSchema,
  admit({ instanceId, snapshotId, pauseSnapshotId }, admission) {
    const record = admission.tx.read.instance(instanceId);
    const isAtRest = [InstanceState.PAUSED, InstanceState.STOPPED].includes(record.instance.state);
    admit(admission, instanceId, !isAtRest);
    admission.draft.notes.snapshotId = snapshotId;
    if (!pauseSnapshotId || pauseSnapshotId === record.pauseSnapshotId) return;
    const message = `Snapshot ${pauseSnapshotId} was a pause, and has been used up. Fork its instance.`;
    throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
  },
  ...capturing,
});

const nameIn = (request: Request) => ("name" in request ? request.name.toLowerCase() : "");
const isLive = (run: Run) => run.stored.fromState === InstanceState.RUNNING;

function admit(admission: Admission, idOrName: string, live: boolean): void {
  const { tx, draft, services } = admission;
  const { name, capabilities } = services.sandboxes.runtimeOf(tx.read.instance(idOrName));
  if (!capabilities.memorySnapshot || (live && !capabilities.liveCheckpoint)) {
    const message = capabilities.memorySnapshot
      ? `The ${name} runtime cannot take a snapshot of a running instance. Pause it first.`
      : `The ${name} runtime takes no snapshots. Use one that has memory_snapshot in "barista node info".`;
    throw new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
  }
  if (live) begin(admission, idOrName, "checkpoint");
  else claim(admission, idOrName);
  draft.notes.snapshotId = newId();
}

/** The workload stands still for this step alone. What it writes is synced afterwards. */
async function capture(run: Run): Promise<void> {
  await withRoomForCopy(run, () => copyFrozen(run));
}

async function copyFrozen(run: Run): Promise<void> {
  const frozenAt = performance.now();
  await flushGuest(run, "save");
  await saveMemory(run, "copy");
  await copyDiskTo(run, run.notes.snapshotId);
  await thaw(run);
  run.operation.frozenMs = performance.now() - frozenAt;
}

async function seal(run: Run<Request>): Promise<void> {
  const snapshot = await (isLive(run) ? sealCaptured(run) : copyPaused(run));
  if (run.operation.kind === captureForFork.kind) {
    run.notes.captured = snapshot;
    return;
  }
  await listSnapshot(run, { ...snapshot, name: nameIn(run.request) });
  run.operation.snapshotId = snapshot.snapshotId;
  if (isWorkloadsOwn(run)) run.store((tx) => pruneAutomatic(run, tx, "", [snapshot.origin]));
}

async function sealCaptured(run: Run) {
  const { snapshots } = run.services;
  const origin = isWorkloadsOwn(run) ? SnapshotOrigin.WORKLOAD : SnapshotOrigin.REQUESTED;
  const snapshot = describeSnapshot(run, SnapshotKind.MEMORY_AND_DISK, origin);
  await snapshots.seal(snapshot, "memory");
  await snapshots.addChecksums(snapshot.snapshotId);
  await snapshots.seal(snapshot, "disk");
  return snapshot;
}

async function copyPaused(run: Run) {
  const paused = pauseSnapshotOf(run);
  if (hasMemory(paused)) await run.services.snapshots.check(paused.snapshotId, "memory", "quick");
  else run.degrade("the instance is at rest without its memory, so only the disk was kept");
  return copyAtRest(run, SnapshotOrigin.REQUESTED);
}
