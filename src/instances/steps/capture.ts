import type { BaristaError } from "../../core/errors.js";
import { milestone } from "../../core/milestones.js";
import {
  InstanceState,
  type Snapshot,
  SnapshotKind,
  type SnapshotOrigin,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Saved, SavePurpose } from "../../runtimes/runtime.js";
import type { Run } from "../run.js";
import { sandboxOf } from "../sandboxes.js";
import {
  describeSnapshot,
  hasMemory,
  pauseSnapshotOf,
  removeUnlisted,
} from "../snapshot-records.js";
import { enter } from "../transitions.js";
import { thaw } from "./guest-kernel.js";
import { type Cause, runPostRestoreHook } from "./hooks.js";
import { withRoomForCopy } from "./room.js";

/** Freezes the workload and writes its memory for the operation's snapshot. It stays frozen. */
export async function saveMemory(run: Run, purpose: SavePurpose): Promise<Saved> {
  const { snapshots, sandboxes } = run.services;
  const folder = await snapshots.begin(run.notes.snapshotId, "memory");
  sandboxes.closeChannel(run.instanceId);
  run.operation.frozeWorkload = true;
  milestone("Logs are fetched and room is made");
  const saved = await run.runtimeSnapshots.save(sandboxOf(run.record), folder, purpose, run.signal);
  milestone("The disk is synced");
  return saved;
}

export async function copyDiskTo(run: Run, snapshotId: string): Promise<void> {
  const folder = await run.services.snapshots.begin(snapshotId, "disk");
  await run.runtimeSnapshots.copyDisk(run.instanceId, folder, run.signal);
}

/** Gives a snapshot a durable copy of the disk of an instance that is at rest. */
export async function sealDiskInto(run: Run, snapshot: Snapshot): Promise<void> {
  await withRoomForCopy(run, () => copyDiskTo(run, snapshot.snapshotId));
  await run.services.snapshots.seal(snapshot, "disk");
}

/** Copies a paused or stopped instance, with its memory if it has any, into the operation's snapshot. */
export async function copyAtRest(run: Run, origin: SnapshotOrigin): Promise<Snapshot> {
  const paused = pauseSnapshotOf(run);
  const fresh = describeSnapshot(run, SnapshotKind.DISK_ONLY, origin);
  const { snapshotId, createdAt } = fresh;
  // The keys are those under which the memory was saved, whatever the host is now.
  const snapshot = hasMemory(paused) ? { ...paused, snapshotId, createdAt, origin } : fresh;
  if (hasMemory(paused)) {
    await run.services.snapshots.copy(paused.snapshotId, snapshotId, "memory", run.signal);
  }
  await sealDiskInto(run, snapshot);
  return snapshot;
}

/** Lets a workload go on that a capture may have left frozen or quiesced. */
export async function letGoOn(run: Run, cause: Cause): Promise<void> {
  await thaw(run);
  await runPostRestoreHook(run, cause);
}

/** Drops what a failed capture wrote, and lets the workload go on if it still can. */
export async function abandonCapture(run: Run, error: BaristaError, cause: Cause): Promise<void> {
  const { operation } = run;
  operation.snapshotId = "";
  // The files go first, because they may be what fills the disk. A sweep gets those that will not go.
  await removeUnlisted(run).catch(() => {});

  if (await run.runtime.isAlive(run.instanceId)) {
    await letGoOn(run, cause);
    run.degrade(`the ${operation.kind} was undone and the instance runs on`);
    run.store((tx) => enter(tx, operation, InstanceState.RUNNING));
  } else {
    await run.services.sandboxes.release(run.record);
    const detail = `the sandbox ended during a ${operation.kind}: ${error.message}`;
    run.degrade("the sandbox has ended, so its memory is lost, and its disk is kept");
    run.store((tx) => enter(tx, operation, InstanceState.STOPPED, { detail }));
  }
}
