import { closeSync, existsSync, fsyncSync, openSync } from "node:fs";
import { join } from "node:path";
import { BLOCK_BYTES } from "./block-map.js";
import { readWholeChain, UNSYNCED_MARK } from "./chain.js";
import { ServedLayer } from "./served-layer.js";

const AHEAD_BLOCKS = 64;
/** A guest that has written more than this since its last sync gains little from a quicker one. */
const SMALL_BATCH_BYTES = 64 << 10;

/**
 * An instance's disk, to read and write. A block is read from the highest layer that holds it, and is
 * zeros if none does. A change that has failed can be made again.
 */
export class LayeredDisk {
  readonly sizeBytes: number;
  readonly top: ServedLayer;
  /** The top comes first. */
  readonly #layers: ServedLayer[];
  #unsyncedBytes = 0;

  constructor(folder: string) {
    const { sizeBytes, sealed, top } = readWholeChain(folder);
    if (!top) throw new Error(`${folder} holds a snapshot's disk, which cannot be written to.`);
    // A node died as it changed the chain. Writes to a top that a power cut can undo would be lost.
    if (existsSync(join(folder, UNSYNCED_MARK))) syncFolder(folder);
    this.sizeBytes = sizeBytes;
    this.top = new ServedLayer(join(folder, top), "r+", sizeBytes);
    const below = sealed.map((name) => new ServedLayer(join(folder, name), "r", sizeBytes));
    this.#layers = [this.top, ...below.reverse()];
  }

  /** Gives the number of bytes, which is short only at the disk's end. */
  read(into: Buffer, offset: number): number {
    const end = Math.min(offset + into.length, this.sizeBytes);
    for (let at = offset; at < end; ) {
      let block = Math.floor(at / BLOCK_BYTES);
      const holder = this.#holderOf(block++);
      while (block * BLOCK_BYTES < end && this.#holderOf(block) === holder) block++;
      const piece = into.subarray(at - offset, Math.min(block * BLOCK_BYTES, end) - offset);
      if (holder) holder.read(piece, at);
      else piece.fill(0);
      at += piece.length;
    }
    return Math.max(0, end - offset);
  }

  write(data: Buffer, offset: number): void {
    const first = Math.floor(offset / BLOCK_BYTES);
    const end = Math.ceil((offset + data.length) / BLOCK_BYTES);
    const isAppend = first > 0 && this.top.holds(first - 1) && !this.top.holds(end - 1);
    this.#change(offset, data.length, () => this.top.write(data, offset));
    this.#unsyncedBytes += data.length;
    // A sync that saves the map takes twice as long. This spares most syncs of a journal or a log that.
    if (isAppend && this.#unsyncedBytes <= SMALL_BATCH_BYTES) this.#copyUp(end, AHEAD_BLOCKS);
  }

  /** The top then holds these blocks as a hole, which hides what the lower layers have. */
  zero(offset: number, bytes: number): void {
    this.#change(offset, bytes, () => this.top.zero(offset, bytes));
  }

  sync(): void {
    this.top.sync();
    this.#unsyncedBytes = 0;
  }

  /** What has not been synced may be lost. */
  close(): void {
    for (const layer of this.#layers) layer.close();
  }

  #change(offset: number, bytes: number, change: () => void): void {
    if (bytes === 0) return;
    // The top holds a block whole or not at all, so it needs the rest of one that changes in part.
    for (const edge of [offset, offset + bytes]) {
      if (edge % BLOCK_BYTES !== 0) this.#copyUp(Math.floor(edge / BLOCK_BYTES), 1);
    }
    change();
    this.top.claim(Math.floor(offset / BLOCK_BYTES), Math.ceil((offset + bytes) / BLOCK_BYTES));
  }

  /** Has the top hold up to so many blocks from here on, as they are. It stops at one that the top has. */
  #copyUp(first: number, maxBlocks: number): void {
    const limit = Math.min(first + maxBlocks, this.sizeBytes / BLOCK_BYTES);
    let end = first;
    while (end < limit && !this.top.holds(end)) end++;
    if (end === first) return;
    const content = Buffer.allocUnsafe((end - first) * BLOCK_BYTES);
    this.read(content, first * BLOCK_BYTES);
    if (content.equals(Buffer.alloc(content.length)))
      this.top.zero(first * BLOCK_BYTES, content.length);
    else this.top.write(content, first * BLOCK_BYTES);
    this.top.claim(first, end);
  }

  #holderOf(block: number): ServedLayer | undefined {
    return this.#layers.find((layer) => layer.holds(block));
  }
}

function syncFolder(folder: string): void {
  const fd = openSync(folder, "r");
  try {
    fsyncSync(fd);
  } finally {
    closeSync(fd);
  }
}
