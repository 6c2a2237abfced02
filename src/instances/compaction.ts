import { SnapshotOrigin } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../journal/journal.js";
import type { Queries } from "../journal/queries.js";
import type { OperationRecord } from "../journal/records.js";
import type { Compactor } from "../snapshots/compactor.js";
import type { SnapshotFiles } from "./snapshot-catalog.js";

export interface CompactionNeeds {
  journal: Journal;
  snapshots: SnapshotFiles;
  compactor: Pick<Compactor, keyof Compactor>;
}

export const inPageStore = (finding: string) => `in the page store, ${finding}`;

/** Whether the snapshot exists, and no operation is at work on it or on its instance. */
export function isIdle(read: Queries, snapshotId: string): boolean {
  const instanceId = read.findSnapshot(snapshotId)?.snapshot.instanceId;
  const isSource = ({ notes }: OperationRecord) => notes.sourceSnapshotId === snapshotId;
  return !!instanceId && !read.openOperationOn(instanceId) && !read.openOperations().some(isSource);
}

/** Moves a snapshot into the page store, unless it is in use. It says whether that is news. */
export async function compactSnapshot(
  { journal, snapshots, compactor }: CompactionNeeds,
  snapshotId: string,
  signal: AbortSignal,
): Promise<boolean> {
  // A pause's disk is the instance's own, even if the pause began as the copy of a snapshot.
  const isPause = journal.read.findSnapshot(snapshotId)?.snapshot.origin === SnapshotOrigin.PAUSE;
  const parts = isPause ? (["memory"] as const) : undefined;
  if (!(await compactor.compact(snapshotId, () => isIdle(journal.read, snapshotId), signal, parts)))
    return false;
  if ((await snapshots.recipesOf(snapshotId)).length === 0) return false;

  const { allocatedBytes } = await snapshots.size(snapshotId);
  return journal.commit((tx) => {
    const record = tx.read.findSnapshot(snapshotId);
    if (!record || record.snapshot.compacted) return false;
    Object.assign(record.snapshot, { compacted: true, sizeBytes: allocatedBytes });
    tx.putSnapshot(record, tx.read.isListed(snapshotId));
    return true;
  });
}

/** Removes the pages that no snapshot needs, and returns what stood in the way. */
export async function collectPages(
  { journal, snapshots, compactor }: CompactionNeeds,
  extent: "all" | "most",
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
