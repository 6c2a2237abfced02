import { statfsSync, statSync } from "node:fs";
import { truncate } from "node:fs/promises";
import { dirname } from "node:path";
import pLimit from "p-limit";
import { writeClaimed } from "./claimed-file.js";
import { allocate } from "./space.js";

/** The reserve leaves this much free for guests, and shrinks by at most this much to do so. */
export const MARGIN_BYTES = 64 << 20;
const SLICE_BYTES = 1 << 20;

export interface Space {
  totalBytes: number;
  freeBytes: number;
  reservedBytes: number;
}

/** A file that holds disk space, so that no guest and no other program can take it. */
export class DiskReserve {
  readonly #oneAtATime = pLimit(1);
  #announcedBytes: number | undefined;

  constructor(
    private readonly path: string,
    readonly claimedPath: string,
  ) {}

  /** Tells all who write to the disk how much of its free space is claimed. */
  announce(bytes: number): void {
    if (bytes === this.#announcedBytes) return;
    try {
      writeClaimed(this.claimedPath, bytes);
      this.#announcedBytes = bytes;
    } catch {
      // On a disk that is too full for this, guests wait anyway. The next call tries again.
    }
  }

  space(): Space {
    const { blocks, bavail, bsize } = statfsSync(dirname(this.path));
    const reservedBytes = statSync(this.path, { throwIfNoEntry: false })?.size ?? 0;
    return { totalBytes: blocks * bsize, freeBytes: bavail * bsize, reservedBytes };
  }

  /**
   * Shrinks to the wanted size, or grows towards it as far as unclaimed space allows.
   * `wanted` is called once earlier resizes have ended.
   */
  resize(wanted: () => { bytes: number; claimedBytes: number }): Promise<void> {
    return this.#oneAtATime(async () => {
      const { freeBytes, reservedBytes } = this.space();
      const { bytes: most, claimedBytes } = wanted();
      const least = Math.max(0, Math.min(reservedBytes, most - MARGIN_BYTES));
      const fitting = reservedBytes + freeBytes - claimedBytes - MARGIN_BYTES;
      const bytes = Math.floor(Math.min(most, Math.max(least, fitting)));
      if (bytes < reservedBytes) await truncate(this.path, bytes);
      if (bytes > reservedBytes) await allocate(this.path, bytes);
    });
  }

  /** Frees 1 MiB, and says whether there was any left. */
  releaseSlice(): Promise<boolean> {
    return this.#oneAtATime(async () => {
      const { reservedBytes } = this.space();
      if (reservedBytes > 0) await truncate(this.path, Math.max(0, reservedBytes - SLICE_BYTES));
      return reservedBytes > 0;
    });
  }
}
