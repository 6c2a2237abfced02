import { BaristaError, messageOf } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { inPageStore } from "../instances/compaction.js";
import { hasMemory } from "../instances/snapshot-records.js";
import { type Context, degrade } from "./repeat.js";

/** Makes an event of the damage that a resume, a compaction or a collection finds and gets past. */
export function reportPageDamage({ services }: Context): void {
  services.compactor.onDamage((finding) => {
    degrade(services, "", inPageStore(finding)).catch((error) =>
      services.log.error({ finding, error: messageOf(error) }, "damage was not journaled"),
    );
  });
}

/** Reads and repairs the page store, and then reads every memory image against its checksums. */
export async function scrub({ services, signal }: Context, reported: Set<string>): Promise<void> {
  const { journal, snapshots, compactor } = services;
  for (const finding of await compactor.scrub(signal))
    await degrade(services, "", inPageStore(finding));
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
