import type { Clock } from "../core/clock.js";
import { Compactor } from "./compactor.js";
import type { PageStore } from "./pages/page-store.js";
import { SnapshotStore } from "./snapshot-store.js";
import { Traffic } from "./traffic.js";

/** The snapshots in a folder, and what moves them into a page store. */
export function openSnapshots(dir: string, pages: Pick<PageStore, keyof PageStore>, clock: Clock) {
  const traffic = new Traffic(clock);
  const snapshots = new SnapshotStore(dir, pages, traffic);
  return { snapshots, compactor: new Compactor(snapshots, pages, traffic) };
}
