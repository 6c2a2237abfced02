// A pack is one file of pages. Its format is in proto/barista/journal/v1/pages.proto.
import { closeSync, openSync } from "node:fs";
import { join } from "node:path";
import { create } from "@bufbuild/protobuf";
import { hasErrno } from "../../core/errors.js";
import { type PackHeader, PackHeaderSchema } from "../../gen/barista/journal/v1/pages_pb.js";
import { Damage, FORMAT, frame, readAt, readFramed } from "./framing.js";
import type { Job } from "./job.js";
import { compressBlocks, decompressBlock } from "./native.js";
import { beyondRepair, repairing, withParity } from "./parity.js";

export const PAGE_BYTES = 4096;
export const PACK_PAGES = 4096;
export const BLOCK_PAGES = 64;
const BLOCK_BYTES = BLOCK_PAGES * PAGE_BYTES;
const HASH_BYTES = 32;

export const packTitle = (name: string) => `the pack ${name}`;
export const missingPack = (name: string) => new Damage(`${packTitle(name)} is missing`);

/** A page of a pack, without its content. */
export interface Entry {
  slot: number;
  hash: Uint8Array;
}

/** Writes a pack's file, in place of any that it has. `pages` has the content of each entry, in order. */
export function writePack(job: Job, id: string, entries: Entry[], pages: Buffer): void {
  const blocks = compressBlocks(
    Array.from({ length: Math.ceil(pages.length / BLOCK_BYTES) }, (_, n) =>
      pages.subarray(n * BLOCK_BYTES, (n + 1) * BLOCK_BYTES),
    ),
  );
  const header = create(PackHeaderSchema, {
    format: FORMAT,
    slots: entries.map(({ slot }) => slot),
    hashes: Buffer.concat(entries.map(({ hash }) => hash)),
    blockBytes: blocks.map(({ length }) => length),
  });
  const content = Buffer.concat([frame(PackHeaderSchema, header), ...blocks]);
  job.packs.write(id, withParity(content));
}

/** An open file of a pack. It can be read even if it is removed meanwhile. */
export class Pack {
  readonly #header: PackHeader;
  readonly #offsets: number[];
  /** For each slot, how many pages come before it, or -1 if it is empty. */
  readonly #positions = new Int32Array(PACK_PAGES).fill(-1);

  private constructor(
    private readonly fd: number,
    readonly name: string,
  ) {
    const { message, end } = readFramed(PackHeaderSchema, fd, packTitle(name));
    this.#header = message;
    this.#offsets = [end];
    for (const bytes of message.blockBytes) this.#offsets.push((this.#offsets.at(-1) ?? 0) + bytes);
    for (const [position, slot] of message.slots.entries()) this.#positions[slot] = position;
  }

  /** Works on a file of the pack. If the work finds damage, it is run again after a repair, or on another file. */
  static with<T>(job: Job, id: string, work: (pack: Pack) => T): T {
    let damage = new Damage(beyondRepair(missingPack(id)));
    do {
      for (const name of job.packs.namesOf(id)) {
        const attempt = () => Pack.withoutRepair(job.dir, name, work);
        try {
          return repairing(job, join(job.dir, name), packTitle(name), attempt);
        } catch (error) {
          if (!(error instanceof Damage)) throw error;
          damage = error;
        }
      }
    } while (job.packs.wasReplaced(id));
    throw damage;
  }

  static withoutRepair<T>(dir: string, name: string, work: (pack: Pack) => T): T {
    let fd: number;
    try {
      fd = openSync(join(dir, name), "r");
    } catch (error) {
      throw hasErrno(error, "ENOENT") ? missingPack(name) : error;
    }
    try {
      return work(new Pack(fd, name));
    } finally {
      closeSync(fd);
    }
  }

  entries(): Entry[] {
    const { slots, hashes } = this.#header;
    return slots.map((slot, n) => ({
      slot,
      hash: hashes.subarray(n * HASH_BYTES, (n + 1) * HASH_BYTES),
    }));
  }

  /** The position of a run of slots, all of which must be filled. */
  positionOf(slot: number, length: number): number {
    const first = this.#positions[slot] ?? -1;
    if (first >= 0 && this.#positions[slot + length - 1] === first + length - 1) return first;
    throw new Damage(`${packTitle(this.name)} lacks a page`);
  }

  /** Reads every block against its checksum, and gives the offset at which the last one ends. */
  verify(): number {
    for (const block of this.#header.blockBytes.keys()) this.readBlock(block);
    return this.#offsets.at(-1) ?? 0;
  }

  /** The pages of a block. They are overwritten when the next block of any pack is read. */
  readBlock(block: number): Buffer {
    const [start = 0, end = 0] = this.#offsets.slice(block, block + 2);
    const count = Math.min(BLOCK_PAGES, this.#header.slots.length - block * BLOCK_PAGES);
    const pages = scratch.pages.subarray(0, count * PAGE_BYTES);
    const stored = readAt(this.fd, start, scratch.frame.subarray(0, end - start));
    if (decompressBlock(stored, pages)) return pages;
    throw new Damage(`${packTitle(this.name)} does not match its checksum`);
  }
}

/** Fresh memory for each block would cost more than the decompression does. */
const scratch = { frame: Buffer.alloc(2 * BLOCK_BYTES), pages: Buffer.alloc(BLOCK_BYTES) };
