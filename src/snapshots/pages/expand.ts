// From a recipe back to its file.
import { closeSync, ftruncateSync, openSync } from "node:fs";
import { dirname } from "node:path";
import {
  type Recipe,
  type RecipePart,
  RecipeSchema,
} from "../../gen/barista/journal/v1/pages_pb.js";
import { readFramed, writeAt } from "./framing.js";
import { checkRoom, type Job } from "./job.js";
import { BLOCK_PAGES, PAGE_BYTES, Pack } from "./pack.js";
import { repairing } from "./parity.js";

export function readRecipe(job: Job, path: string): Recipe {
  return repairing(job, path, path, () => readRecipeWithoutRepair(path).message);
}

export function readRecipeWithoutRepair(path: string) {
  const fd = openSync(path, "r");
  try {
    return readFramed(RecipeSchema, fd, path);
  } finally {
    closeSync(fd);
  }
}

/** Writes a recipe's file, with holes for its zeros. It is not synced. */
export function expand(job: Job, recipePath: string, path: string): void {
  const { parts, sizeBytes } = readRecipe(job, recipePath);
  const pages = parts.flatMap(({ lengths }) => lengths).reduce((sum, length) => sum + length, 0);
  checkRoom(dirname(path), pages * PAGE_BYTES);
  const fd = openSync(path, "wx", 0o644);
  try {
    // Writing within a file's length is quicker than extending it. The last page may overshoot.
    ftruncateSync(fd, Number(sizeBytes));
    for (const part of parts) {
      readPart(job, part, (offset, data) => writeAt(fd, offset, data));
    }
    ftruncateSync(fd, Number(sizeBytes));
  } finally {
    closeSync(fd);
  }
}

/** The room that a recipe's file takes, without its holes. */
export function expandedBytes(recipePath: string): number {
  const lengths = readRecipeWithoutRepair(recipePath).message.parts.flatMap((part) => part.lengths);
  return lengths.reduce((sum, length) => sum + length, 0) * PAGE_BYTES;
}

/** Reads all that a recipe needs against its checksums. */
export function verify(job: Job, recipePath: string): void {
  for (const part of readRecipe(job, recipePath).parts) readPart(job, part, () => {});
}

/**
 * Gives the pages in the pack's order, and not the file's, so that each block is read only once.
 * After a repair it gives them again from the first.
 */
export function readPart(
  job: Job,
  { pack: id, pages, slots, lengths }: RecipePart,
  take: (offset: number, data: Buffer) => void,
): void {
  Pack.with(job, id, (pack) => {
    const piecesByBlock: { page: number; from: number; length: number }[][] = [];
    for (const [run, runLength] of lengths.entries()) {
      const first = pack.positionOf(slots[run] ?? 0, runLength);
      for (let done = 0; done < runLength; ) {
        const block = Math.floor((first + done) / BLOCK_PAGES);
        const from = (first + done) % BLOCK_PAGES;
        const length = Math.min(runLength - done, BLOCK_PAGES - from);
        piecesByBlock[block] ??= [];
        piecesByBlock[block].push({ page: (pages[run] ?? 0) + done, from, length });
        done += length;
      }
    }
    // The blocks that are not needed are gaps in the array, which this skips.
    piecesByBlock.forEach((pieces, block) => {
      const data = pack.readBlock(block);
      for (const [n, { page, from, length }] of pieces.entries()) {
        // One page may fill a whole disk.
        if (n % BLOCK_PAGES === 0) job.throttle();
        take(page * PAGE_BYTES, data.subarray(from * PAGE_BYTES, (from + length) * PAGE_BYTES));
      }
    });
  });
}
