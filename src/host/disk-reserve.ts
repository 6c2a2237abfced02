import { statfsSync, statSync } from "node:fs";
import { truncate } from "node:fs/promises";
import { dirname } from "node:path";
import pLimit from "p-limit";
import { run } from "./programs.js";

/**
 * The reserve leaves this much free, and gives up as much again to do so. Disks are sparse, so a
 * guest's writes fail on a host that is quite full.
 */
export const MARGIN_BYTES = 64 << 20;
const SLICE_BYTES = 1 << 20;

export interface Space {
  totalBytes: number;
  freeBytes: number;
  reservedBytes: number;
}

/** A file that holds disk space, so that no guest and no other program can take it. */
export class DiskReserve {
  readonly #inTurn = pLimit(1);

  constructor(private readonly path: string) {}

  space(): Space {
    const { blocks, bavail, bsize } = statfsSync(dirname(this.path));
    const reservedBytes = statSync(this.path, { throwIfNoEntry: false })?.size ?? 0;
    return { totalBytes: blocks * bsize, freeBytes: bavail * bsize, reservedBytes };
  }

  /** Shrinks to the size, or grows towards it as far as the disk allows. The size is read in turn. */
  resize(wanted: () => number): Promise<void> {
    return this.#inTurn(async () => {
      const { freeBytes, reservedBytes } = this.space();
      const most = wanted();
      const least = Math.max(0, Math.min(reservedBytes, most - MARGIN_BYTES));
      const bytes = Math.min(most, Math.max(least, reservedBytes + freeBytes - MARGIN_BYTES));
      if (bytes < reservedBytes) await truncate(this.path, bytes);
      if (bytes > reservedBytes) await run("fallocate", ["--length", String(bytes), this.path]);
    });
  }

  /** Gives up a little, and says whether there was any left. */
  releaseSlice(): Promise<boolean> {
    return this.#inTurn(async () => {
      const { reservedBytes } = this.space();
      if (reservedBytes > 0) await truncate(this.path, Math.max(0, reservedBytes - SLICE_BYTES));
      return reservedBytes > 0;
    });
  }
}
