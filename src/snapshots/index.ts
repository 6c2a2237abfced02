import type { Clock } from "../core/clock.js";
import { SnapshotActivity } from "./activity.js";
import { Checksums } from "./checksums.js";
import { Compactor } from "./compactor.js";
import type { PageStore } from "./pages/page-store.js";
import { SnapshotStore } from "./snapshot-store.js";
import { Verifier } from "./verifier.js";

/** The snapshots in a folder, what moves them into a page store, and what verifies them. */
export function openSnapshots(dir: string, pages: Pick<PageStore, keyof PageStore>, clock: Clock) {
  const activity = new SnapshotActivity(clock);
  const checksums = new Checksums();
  const snapshots = new SnapshotStore(dir, pages, checksums, activity);
  return {
    snapshots,
    compactor: new Compactor(snapshots, pages, checksums, activity),
    verifier: new Verifier(snapshots, checksums, activity, clock),
  };
}
