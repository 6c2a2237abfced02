import type { Logger } from "pino";
import { BaristaError, messageOf } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { CompactionNeeds } from "../instances/compaction.js";
import { inPageStore, isIdle } from "../instances/compaction.js";
import { hasMemory } from "../instances/snapshot-catalog.js";

/** Makes an event of the damage that a resume, a compaction or a collection finds and gets past. */
export function reportPageDamage({ journal, compactor }: CompactionNeeds, log: Logger): void {
  compactor.onDamage((finding) => {
    journal
      .degrade("", inPageStore(finding))
      .catch((error) =>
        log.error({ finding, error: messageOf(error) }, "damage was not journaled"),
      );
  });
}

/** Reads and repairs the page store, and then reads every memory image against its checksums. */
export async function scrub(
  { journal, snapshots, compactor }: CompactionNeeds,
  signal: AbortSignal,
  reported: Set<string>,
): Promise<void> {
  for (const finding of await compactor.scrub(signal))
    await journal.degrade("", inPageStore(finding));
  for (const manifest of journal.read.scanManifests()) {
    const { snapshotId, instanceId } = manifest.snapshot;
    if (signal.aborted || reported.has(snapshotId) || !hasMemory(manifest)) continue;
    const error = await snapshots.check(snapshotId, "memory", "thorough").catch(BaristaError.from);
    if (error?.reason !== ErrorReason.SNAPSHOT_INVALIDATED) continue;
    // Files that an operation has removed meanwhile are not damaged.
    if (!isIdle(journal.read, snapshotId)) continue;
    await journal.degrade(instanceId, `SNAPSHOT_INVALIDATED: ${error.message}`);
    reported.add(snapshotId);
  }
}
