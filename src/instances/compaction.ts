import { SnapshotOrigin } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Services } from "./services.js";

export const inPageStore = (finding: string) => `in the page store, ${finding}`;

/** Whether the snapshot is listed, and no operation is at work on its instance. */
export function isIdle({ journal }: Services, snapshotId: string): boolean {
  const instanceId = journal.read.findSnapshot(snapshotId)?.snapshot.instanceId;
  return !!instanceId && !journal.read.openOperationOn(instanceId);
}

/** Moves a snapshot into the page store, unless it is in use. It says whether that is news. */
export async function compactSnapshot(
  services: Services,
  snapshotId: string,
  signal: AbortSignal,
): Promise<boolean> {
  const { journal, snapshots, compactor } = services;
  // A pause's disk is the instance's own, even if the pause began as the copy of a snapshot.
  const isPause = journal.read.findSnapshot(snapshotId)?.snapshot.origin === SnapshotOrigin.PAUSE;
  const parts = isPause ? (["memory"] as const) : undefined;
  if (!(await compactor.compact(snapshotId, () => isIdle(services, snapshotId), signal, parts)))
    return false;
  if ((await snapshots.recipesOf(snapshotId)).length === 0) return false;

  const { allocatedBytes } = await snapshots.size(snapshotId);
  return journal.commit((tx) => {
    const record = tx.read.findSnapshot(snapshotId);
    if (!record || record.snapshot.compacted) return false;
    Object.assign(record.snapshot, { compacted: true, sizeBytes: allocatedBytes });
    tx.putSnapshot(record);
    return true;
  });
}

/** Removes the pages that no snapshot needs, and returns what stood in the way. */
export async function collectPages(
  { journal, snapshots, compactor }: Services,
  extent: "all" | "most",
  signal: AbortSignal,
): Promise<string[]> {
  for (const { snapshot } of journal.read.snapshots()) {
    const { snapshotId, instanceId, compacted } = snapshot;
    if (!compacted || (await snapshots.recipesOf(snapshotId)).length > 0) continue;
    if (journal.read.openOperationOn(instanceId) || !journal.read.findSnapshot(snapshotId))
      continue;
    // Its pages would look unneeded, and then putting its folder back would not help.
    return [`the files of snapshot ${snapshotId} are missing. Put them back, or delete it`];
  }
  return compactor.collect(extent, signal);
}
