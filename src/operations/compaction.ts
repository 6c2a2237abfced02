import type { Services } from "./services.js";

/** Moves a snapshot into the page store, unless it is in use. It says whether that is news. */
export async function compactSnapshot(
  { journal, snapshots, compactor }: Services,
  snapshotId: string,
  signal: AbortSignal,
): Promise<boolean> {
  const isIdle = () => {
    const instanceId = journal.read.findSnapshot(snapshotId)?.snapshot.instanceId;
    return !!instanceId && !journal.read.openOperationOn(instanceId);
  };
  if (!(await compactor.compact(snapshotId, isIdle, signal))) return false;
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
