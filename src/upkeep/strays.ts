import { decodeTime } from "ulid";
import { isUlid } from "../core/ids.js";
import { EventType } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../journal/journal.js";
import type { Queries } from "../journal/queries.js";
import { STRAYS } from "../journal/queries.js";
import type { SnapshotStore } from "../snapshots/snapshot-store.js";

// The journal is written before anything is made. So a disk or a snapshot that it cannot have known
// of is no orphan: the journal is an old copy, and that stray may be someone's session.

/** Puts a disk or a snapshot beyond the reach of sweeps, and says so once. */
export function keepStray(journal: Journal, what: string, id: string): Promise<void> {
  return journal.commit((tx) => {
    if (tx.read.strayIds().includes(id)) return;
    tx.putSetting(STRAYS, [...tx.read.strayIds(), id].join(" "));
    const message = `the journal knows nothing of the ${what} ${id}, so it is left in place. Put a newer journal back, or delete it by hand`;
    tx.emit({ type: EventType.DEGRADATION, message });
  });
}

/** Keeps the snapshots that are newer than the journal. It must run before any operation does. */
export async function keepStraySnapshots(
  journal: Journal,
  snapshots: Pick<SnapshotStore, "list">,
): Promise<void> {
  const { read } = journal;
  const lastEndMs = read.lastOperationEndMs();
  for (const id of (await snapshots.list()).filter(isUlid)) {
    const isNewer = decodeTime(id.toUpperCase()) > lastEndMs;
    if (isNewer && !isAccountedFor(read, id)) await keepStray(journal, "snapshot", id);
  }
}

/** Whether a snapshot has a manifest, or is being made. */
export function isAccountedFor(read: Queries, snapshotId: string): boolean {
  if (read.findSnapshot(snapshotId)) return true;
  const isBeingMade = read
    .openOperations()
    .some(({ notes }) => [notes.snapshotId, notes.workingCopyId].includes(snapshotId));
  // The second look catches an operation that ended since the first. A damaged row may be the maker.
  return isBeingMade || !!read.findSnapshot(snapshotId) || read.damagedRows.size > 0;
}
