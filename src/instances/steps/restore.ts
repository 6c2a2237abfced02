import { BaristaError } from "../../core/errors.js";
import { milestone } from "../../core/milestones.js";
import { templateHash } from "../../core/snapshot-keys.js";
import { ErrorReason, EventType, type Snapshot } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { InstanceRecord } from "../../journal/records.js";
import type { Started } from "../../runtimes/runtime.js";
import type { Run } from "../run.js";
import { sandboxOf } from "../sandboxes.js";
import type { Services } from "../services.js";
import { hasMemory, pauseSnapshotOf } from "../snapshot-records.js";
import { runRestoreDuties } from "./guest-kernel.js";
import { expandMemory } from "./room.js";

/** The reasons that say that memory will never restore, as opposed to not just now. */
const REFUSALS = [
  ErrorReason.BUNDLE_MISMATCH,
  ErrorReason.CPU_CLASS_MISMATCH,
  ErrorReason.SNAPSHOT_INVALIDATED,
];

/** Throws unless the snapshot has memory, and its keys fit this host and this instance. */
export function checkKeys(
  { host, sandboxes }: Services,
  record: InstanceRecord,
  snapshot: Snapshot | undefined,
): asserts snapshot is Snapshot {
  if (!hasMemory(snapshot)) {
    const message = snapshot ? "Only the disk was kept." : "The paused memory was deleted.";
    throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
  }
  const { cpuClass, runtimeBundleRef: bundleRef } = snapshot;
  if (cpuClass !== host.cpuClass) {
    const message = `The memory was saved on a processor of class ${cpuClass}, and this one is ${host.cpuClass}.`;
    throw new BaristaError(ErrorReason.CPU_CLASS_MISMATCH, message);
  }
  if (!sandboxes.runtimeOf(record).snapshots?.hasBundle(bundleRef)) {
    const message = `The memory belongs to the bundle ${bundleRef}, which this node does not have.`;
    throw new BaristaError(ErrorReason.BUNDLE_MISMATCH, message);
  }
  if (
    snapshot.templateHash !== templateHash({ ...sandboxOf(record), bundleRef, arch: host.arch })
  ) {
    const message = "The memory was saved with another image, architecture or size of instance.";
    throw new BaristaError(ErrorReason.BUNDLE_MISMATCH, message);
  }
}

/**
 * Whether the instance's paused memory has run. A mark that the runtime proves wrong is taken away.
 * A release may destroy that proof, so ask first.
 */
export async function hasMemoryRun(run: Run): Promise<boolean> {
  const { snapshots } = run.services;
  const id = run.record.pauseSnapshotId;
  if (!(await snapshots.isUsed(id))) return false;
  if (!(await run.runtimeSnapshots.neverRan(run.instanceId))) return true;
  await snapshots.unmarkUsed(id);
  return false;
}

/** Runs the instance's paused memory, or returns why it never can. A passing failure is thrown. */
export async function restoreMemory(run: Run): Promise<Started | BaristaError> {
  const { record, services, runtime, signal } = run;
  const { snapshots } = services;
  const id = record.pauseSnapshotId;
  const sandbox = sandboxOf(record);
  const memory = {
    folder: snapshots.folder(id, "memory"),
    allowChanges: (file: string) => snapshots.allowChanges(id, file),
  };
  try {
    // Memory that has run is past judging: its sandbox is adopted, or it is lost.
    if (!(await hasMemoryRun(run))) {
      checkKeys(services, record, pauseSnapshotOf(run));
      await snapshots.check(id, "memory", "quick");
      await expandMemory(run, id);
      milestone("The snapshot is checked");
      await runtime.prepare(sandbox, { memory }, signal);
      await snapshots.markUsed(id);
    }
    const started = await runtime.go(sandbox, { memory }, signal);
    milestone("The runtime loads the memory");
    const report = await runRestoreDuties(run);
    if (report) run.emit(EventType.RESTORED, report);
    return started;
  } catch (caught) {
    run.signal.throwIfAborted();
    const error = BaristaError.from(caught);
    return REFUSALS.includes(error.reason) ? error : diagnose(run, error);
  }
}

/** Finds out whether the memory is to blame for a restore that failed. */
async function diagnose(run: Run, error: BaristaError): Promise<BaristaError> {
  const { snapshots } = run.services;
  const id = run.record.pauseSnapshotId;
  if (await hasMemoryRun(run)) {
    if (await run.runtime.isAlive(run.instanceId)) throw error;
    const message = `The memory has already run once, and that sandbox has ended: ${error.message}`;
    return new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
  }
  const damage = await snapshots.check(id, "memory", "thorough").catch(BaristaError.from);
  if (damage?.reason === ErrorReason.SNAPSHOT_INVALIDATED) return damage;
  const advice = `The memory is kept, so try again. To do without it, run "barista snapshot delete ${id}" first.`;
  throw new BaristaError(error.reason, `${error.message} ${advice}`, { cause: error });
}
