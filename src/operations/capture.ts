import { create } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import type { BaristaError } from "../core/errors.js";
import { templateHash } from "../core/snapshot-keys.js";
import {
  InstanceState,
  type Snapshot,
  type SnapshotKind,
  SnapshotSchema,
  SnapshotTier,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { type Cause, runPostRestoreHook } from "./hooks.js";
import type { Run } from "./run.js";
import { sandboxOf } from "./sandboxes.js";
import { enter } from "./transitions.js";

/** The record of the snapshot that the operation is making. */
export function describeSnapshot(run: Run, kind: SnapshotKind): Snapshot {
  const { host, clock } = run.services;
  const sandbox = sandboxOf(run.record);
  return create(SnapshotSchema, {
    snapshotId: run.notes.snapshotId,
    instanceId: run.instanceId,
    kind,
    cpuClass: host.cpuClass,
    templateHash: templateHash({ ...sandbox, arch: host.arch }),
    runtimeBundleRef: sandbox.bundleRef,
    tier: SnapshotTier.LOCAL,
    createdAt: timestampFromMs(clock.now()),
    preSnapshotHook: run.notes.preSnapshotHook,
  });
}

/** Drops what a failed capture wrote, and lets the workload go on if it still can. */
export async function abandonCapture(run: Run, error: BaristaError, cause: Cause): Promise<void> {
  const { snapshots, sandboxes } = run.services;
  const { runtime, operation } = run;
  // The files go first, because they may be what fills the disk.
  await snapshots.remove(run.notes.snapshotId);

  if (await runtime.isAlive(run.instanceId)) {
    await runtime.thaw(sandboxOf(run.record));
    sandboxes.closeChannel(run.instanceId);
    await runPostRestoreHook(run, cause);
    run.degrade(`the ${operation.kind} was undone and the instance runs on`);
    run.store((tx) => enter(tx, operation, InstanceState.RUNNING));
  } else {
    await sandboxes.release(run.record);
    const detail = `the sandbox ended during a ${operation.kind}: ${error.message}`;
    run.degrade("the sandbox has ended, so its memory is lost, and its disk is kept");
    run.store((tx) => enter(tx, operation, InstanceState.STOPPED, { detail }));
  }
}
