import { BaristaError } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { hasMemory } from "../operations/snapshot-records.js";
import { type Context, degrade } from "./repeat.js";

/** Reads every memory image against its checksums, which a resume has no time for. */
export async function scrub({ services, signal }: Context, reported: Set<string>): Promise<void> {
  const { journal, snapshots } = services;
  for (const { snapshot } of journal.read.snapshots()) {
    const { snapshotId, instanceId } = snapshot;
    if (signal.aborted || reported.has(snapshotId) || !hasMemory(snapshot)) continue;
    const error = await snapshots.check(snapshotId, "memory", "thorough").catch(BaristaError.from);
    if (error?.reason !== ErrorReason.SNAPSHOT_INVALIDATED) continue;
    // Files that an operation has removed meanwhile are not damaged.
    if (journal.read.openOperationOn(instanceId) || !journal.read.findSnapshot(snapshotId))
      continue;
    await degrade(services, instanceId, `SNAPSHOT_INVALIDATED: ${error.message}`);
    reported.add(snapshotId);
  }
}
