import type { Extent } from "../disks/merge-plan.js";
import { SnapshotOrigin } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../journal/journal.js";
import type { Queries } from "../journal/queries.js";
import { isOffloaded, type OperationRecord } from "../journal/records.js";
import type { Compactor } from "../snapshots/compactor.js";
import type { SnapshotFiles } from "./snapshot-catalog.js";

export interface CompactionNeeds {
  journal: Journal;
  snapshots: SnapshotFiles;
  compactor: Pick<Compactor, keyof Compactor>;
}

export const inPageStore = (finding: string) => `in the page store, ${finding}`;

/** Whether the node has the snapshot's files, and no operation is at work on it or on its instance. */
export function isIdle(read: Queries, snapshotId: string): boolean {
  const manifest = read.findSnapshot(snapshotId);
  const instanceId = manifest && !isOffloaded(manifest) && manifest.snapshot.instanceId;
  const isSource = ({ notes }: OperationRecord) => notes.sourceSnapshotId === snapshotId;
  return !!instanceId && !read.openOperationOn(instanceId) && !read.openOperations().some(isSource);
}

/** A template is there to be forked quickly, so only `gc` takes its disk into the page store. */
function keepsDisk(read: Queries, snapshotId: string, extent: Extent): boolean {
  // A pause's disk is the instance's own, even if the pause began as the copy of a snapshot.
  if (read.findSnapshot(snapshotId)?.snapshot.origin === SnapshotOrigin.PAUSE) return true;
  return extent === "most" && read.templateNamesOf(snapshotId).length > 0;
}

/** Moves a snapshot into the page store, unless it is in use. It says whether that is news. */
export async function compactSnapshot(
  needs: CompactionNeeds,
  snapshotId: string,
  extent: Extent,
  signal: AbortSignal,
): Promise<boolean> {
  const { read } = needs.journal;
  const parts = keepsDisk(read, snapshotId, extent) ? (["memory"] as const) : undefined;
  return (
    (await needs.compactor.compact(snapshotId, () => isIdle(read, snapshotId), signal, parts)) &&
    noteCompacted(needs, snapshotId)
  );
}

/** Moves the layers that only compacted snapshots share into the page store, and returns what failed. */
export function compactSharedLayers(
  needs: CompactionNeeds,
  extent: Extent,
  signal: AbortSignal,
): Promise<Map<string, unknown>> {
  const { read } = needs.journal;
  return needs.compactor.compactShared(
    (snapshotId) => isIdle(read, snapshotId) && !keepsDisk(read, snapshotId, extent),
    (snapshotId) => noteCompacted(needs, snapshotId),
    signal,
  );
}

/** It says whether the snapshot was not known to have anything in the page store. */
async function noteCompacted({ journal, snapshots }: CompactionNeeds, snapshotId: string) {
  if ((await snapshots.recipesOf(snapshotId)).length === 0) return false;
  const { allocatedBytes } = await snapshots.size(snapshotId);
  return journal.commit((tx) => {
    const record = tx.read.findSnapshot(snapshotId);
    if (!record) return false;
    const { compacted, sizeBytes } = record.snapshot;
    if (compacted && sizeBytes <= allocatedBytes) return false;
    Object.assign(record.snapshot, { compacted: true, sizeBytes: allocatedBytes });
    tx.putSnapshot(record, tx.read.isListed(snapshotId));
    return !compacted;
  });
}

/** Removes the pages that no snapshot needs, and returns what stood in the way. */
export async function collectPages(
  { journal, snapshots, compactor }: CompactionNeeds,
  extent: Extent,
  signal: AbortSignal,
): Promise<string[]> {
  for (const { snapshot } of journal.read.scanManifests()) {
    const { snapshotId, compacted } = snapshot;
    if (!compacted || (await snapshots.recipesOf(snapshotId)).length > 0) continue;
    if (!isIdle(journal.read, snapshotId)) continue;
    // Its pages would look unneeded, and then putting its folder back would not help.
    return [`the files of snapshot ${snapshotId} are missing. Put them back, or delete it`];
  }
  return compactor.collect(extent, signal);
}
