import { type FileHandle, open } from "node:fs/promises";
import { hasErrno } from "../core/errors.js";
import { libc } from "../host/libc.js";
import {
  BLOCK_BYTES,
  EMPTY_PAGE,
  FULL_PAGE,
  PAGE_BYTES,
  pageOffset,
  REGION_BYTES,
  regionCount,
  runsIn,
} from "./block-map.js";
import { hasMap } from "./chain.js";

const SEEK = { data: 3, hole: 4 };

/**
 * One layer, as the node reads it. Holes only save it the reading of zeros: a copy of the file
 * without them is the same layer.
 */
export class StoredLayer {
  /** The last answer of the file system: a hole from `asked`, and then data from `start` to `end`. */
  #found = { asked: 0, start: 0, end: 0 };

  private constructor(
    readonly file: FileHandle,
    private readonly hasMap: boolean,
    private readonly sizeBytes: number,
  ) {}

  static async open(path: string, sizeBytes: number): Promise<StoredLayer> {
    return new StoredLayer(await open(path, "r"), hasMap(path), sizeBytes);
  }

  static async isEmpty(path: string, sizeBytes: number): Promise<boolean> {
    const layer = await StoredLayer.open(path, sizeBytes);
    try {
      for (let region = 0; region < regionCount(sizeBytes); region++) {
        if ((await layer.page(region)) !== EMPTY_PAGE) return false;
      }
      return true;
    } finally {
      await layer.file.close();
    }
  }

  /** A page without any bit is EMPTY_PAGE itself. */
  async page(region: number): Promise<Buffer> {
    if (!this.hasMap) return FULL_PAGE;
    const offset = pageOffset(this.sizeBytes, region);
    if (this.#seek(offset, SEEK.data) >= offset + PAGE_BYTES) return EMPTY_PAGE;
    const page = await this.read(offset, Buffer.allocUnsafe(PAGE_BYTES));
    return page.equals(EMPTY_PAGE) ? EMPTY_PAGE : page;
  }

  async read(offset: number, into: Buffer): Promise<Buffer> {
    for (let at = 0; at < into.length; ) {
      const { bytesRead } = await this.file.read(into, at, into.length - at, offset + at);
      if (bytesRead === 0) throw new Error("A layer of the disk is cut short.");
      at += bytesRead;
    }
    return into;
  }

  /** The start and the end of each stretch of these blocks of a region that may be other than zeros. */
  *dataIn(region: number, blocks: Buffer): Generator<[number, number]> {
    const offsetOf = (bit: number) =>
      Math.min(region * REGION_BYTES + bit * BLOCK_BYTES, this.sizeBytes);
    for (const [firstBit, endBit] of runsIn(blocks)) {
      const runEnd = offsetOf(endBit);
      for (let at = offsetOf(firstBit); at < runEnd; ) {
        const { start, end } = this.#dataFrom(at);
        if (start >= runEnd) break;
        yield [Math.max(at, start), Math.min(end, runEnd)];
        at = end;
      }
    }
  }

  #dataFrom(offset: number) {
    if (offset < this.#found.asked || offset >= this.#found.end) {
      const start = this.#seek(offset, SEEK.data);
      const end = Number.isFinite(start) ? this.#seek(start, SEEK.hole) : start;
      // The host's blocks may be smaller than ours.
      this.#found = {
        asked: offset,
        start: Math.floor(start / BLOCK_BYTES) * BLOCK_BYTES,
        end: Math.ceil(end / BLOCK_BYTES) * BLOCK_BYTES,
      };
    }
    return this.#found;
  }

  #seek(offset: number, whence: number): number {
    try {
      return libc().lseek(this.file.fd, offset, whence);
    } catch (error) {
      if (hasErrno(error, "ENXIO")) return Number.POSITIVE_INFINITY;
      throw error;
    }
  }
}
