import { existsSync } from "node:fs";
import { join } from "node:path";
import type { Clock } from "../core/clock.js";
import { syncPath } from "../host/files.js";
import type { SnapshotActivity } from "./activity.js";
import type { Checksums } from "./checksums.js";
import { filesIn, storeChecksums } from "./manifest.js";
import { RECIPE, type SnapshotStore } from "./snapshot-store.js";

/** Reading a piece takes about a millisecond, so this leaves wakes nearly all of the time. */
const WAIT_DURING_WAKES_MS = 100;

/** Reads memory images in the background, so that a restore does not have to. */
export class Verifier {
  constructor(
    private readonly snapshots: SnapshotStore,
    private readonly checksums: Checksums,
    private readonly activity: SnapshotActivity,
    private readonly clock: Clock,
  ) {}

  /** The snapshots whose memory this process has left without a checksum. */
  owed(): string[] {
    return [...this.activity.pendingChecksums];
  }

  /**
   * Checks the memory as a restore would, and gives a checksum to each file that has none. It returns
   * false if the snapshot is not idle, or is used meanwhile.
   */
  verify(snapshotId: string, isIdle: () => boolean, stop: AbortSignal): Promise<boolean> {
    const { activity, snapshots } = this;
    return activity.untilUsed(snapshotId, async (used) => {
      if (!isIdle()) return false;
      try {
        if (!(await snapshots.isUsed(snapshotId))) await this.#read(snapshotId, used, stop);
      } catch (error) {
        if (used.aborted || stop.aborted) return false;
        // To try again after every operation would read the whole image each time.
        activity.pendingChecksums.delete(snapshotId);
        throw error;
      }
      if (!used.aborted) activity.pendingChecksums.delete(snapshotId);
      return !used.aborted;
    });
  }

  async #read(snapshotId: string, ...signals: AbortSignal[]): Promise<void> {
    const { activity, snapshots } = this;
    const throwIfAborted = () => {
      for (const signal of signals) signal.throwIfAborted();
    };
    const throttle = async () => {
      if (activity.isWaking) await this.clock.sleep(WAIT_DURING_WAKES_MS);
      throwIfAborted();
    };
    await snapshots.check(snapshotId, "memory", "quick", throttle);

    const folder = snapshots.folder(snapshotId, "memory");
    const sums = new Map<string, number>();
    for (const { name, crc32 } of await filesIn(folder)) {
      const path = join(folder, name);
      if (crc32 !== undefined) continue;
      try {
        if (existsSync(path + RECIPE)) continue;
        // After a power cut the checksum must not be of writes that never reached the disk.
        await syncPath(path);
        sums.set(name, await this.checksums.take(path, throttle));
      } catch (error) {
        // A compaction may take the file away at any time, and its pages have checksums of their own.
        if (!existsSync(path + RECIPE)) throw error;
      }
    }
    if (sums.size === 0) return;
    await activity.turns.take(snapshotId, async () => {
      throwIfAborted();
      await storeChecksums(folder, sums);
    });
  }
}
