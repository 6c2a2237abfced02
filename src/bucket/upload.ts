// From files to objects. It goes by page, because pages shift from one memory image to the next.
import { hash } from "node:crypto";
import { type FileHandle, open } from "node:fs/promises";
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import {
  type BackupFile,
  BackupFileSchema,
  PackUseSchema,
  SegmentSchema,
} from "../gen/barista/journal/v1/bucket_pb.js";
import { addToRuns } from "../snapshots/pages/compact.js";
import { nextData } from "../snapshots/pages/native.js";
import type { Bucket } from "./bucket.js";

export const PAGE_BYTES = 4096;
const PACK_PAGES = 1024;
const SEGMENT_BYTES = 1 << 30;
/** Hashing this much holds up the node for a millisecond or so. */
const CHUNK_BYTES = 512 << 10;
const HASH_BYTES = 16;
const MAX_SENDING = 4;
/** About 200 MB of the node's memory. Beyond it, pages are sent whether the bucket has them or not. */
const MAX_KNOWN_PAGES = 2 << 20;
const ZERO_PAGE = Buffer.alloc(PAGE_BYTES);

/** Its name is known once it is full. */
interface Pack {
  name: string;
  pages: number;
}

interface Use {
  pages: number[];
  slots: number[];
  lengths: number[];
  hashes: string[];
}

/** Sends files, one after another. Their objects are there once `finish` has resolved. */
export class Upload {
  /** The pages that need not be sent, by their hashes. */
  readonly #known = new Map<string, { pack: Pack; slot: number }>();
  readonly #sending = new Set<Promise<void>>();
  #failure: unknown;
  #pack: Pack = { name: "", pages: 0 };
  #content = Buffer.alloc(0);
  /** These are whole, since every project's packs are named by them. */
  #hashes: Buffer[] = [];

  constructor(
    private readonly bucket: Bucket,
    private readonly generation: string,
    private readonly signal: AbortSignal,
  ) {}

  /** Takes note of the pages of a file that the bucket has, and keeps until this upload's head is there. */
  async learn({ segments }: BackupFile): Promise<void> {
    for (const name of segments) {
      if (this.#known.size >= MAX_KNOWN_PAGES) return;
      // The pages of one that is lost are sent again.
      const segment = await this.bucket.findIntact(name, this.signal);
      for (const use of segment ? fromBinary(SegmentSchema, segment).uses : []) {
        const hashes = Buffer.from(use.hashes);
        // A download fetches whole packs, so one that is mostly unneeded is let go.
        if (hashes.length / HASH_BYTES < use.packPages / 2) continue;
        const pack = { name: use.pack, pages: use.packPages };
        let at = 0;
        for (const [run, first] of use.slots.entries()) {
          for (let slot = first; slot < first + (use.lengths[run] ?? 0); slot++, at += HASH_BYTES)
            this.#known.set(hashes.toString("latin1", at, at + HASH_BYTES), { pack, slot });
        }
      }
    }
  }

  async send(name: string, path: string): Promise<BackupFile> {
    const handle = await open(path);
    try {
      const { size } = await handle.stat();
      const file = create(BackupFileSchema, { name, sizeBytes: BigInt(size) });
      if (size <= PAGE_BYTES) return { ...file, content: await handle.readFile() };
      for (let start = 0; start < size; start += SEGMENT_BYTES)
        await this.#sendSegment(file, handle, start, Math.min(size, start + SEGMENT_BYTES));
      return { ...file, packs: [...new Set(file.packs)] };
    } finally {
      await handle.close();
    }
  }

  async finish(): Promise<void> {
    await Promise.all(this.#sending);
    if (this.#failure) throw this.#failure;
  }

  async #sendSegment(
    file: BackupFile,
    handle: FileHandle,
    start: number,
    end: number,
  ): Promise<void> {
    const uses = new Map<Pack, Use>();
    const chunk = Buffer.allocUnsafe(CHUNK_BYTES);
    for (let offset = start; offset < end; offset += CHUNK_BYTES) {
      this.signal.throwIfAborted();
      const data = nextData(handle.fd, offset) ?? end;
      if (data >= end) break;
      offset = data - (data % CHUNK_BYTES);
      const wanted = Math.min(CHUNK_BYTES, end - offset);
      const { bytesRead } = await handle.read(chunk, 0, wanted, offset);
      if (bytesRead < wanted) throw new Error(`${file.name} has shrunk during its upload.`);
      chunk.fill(0, bytesRead);
      for (let at = 0; at < bytesRead; at += PAGE_BYTES) {
        const page = chunk.subarray(at, at + PAGE_BYTES);
        if (page.equals(ZERO_PAGE)) continue;
        this.#place(page, (offset + at) / PAGE_BYTES, uses);
        if (this.#pack.pages === PACK_PAGES) await this.#sendPack();
      }
    }
    if (this.#pack.pages > 0) await this.#sendPack();
    if (uses.size === 0) return;

    const segment = create(SegmentSchema);
    for (const [{ name: pack, pages: packPages }, use] of uses) {
      const hashes = Buffer.from(use.hashes.join(""), "latin1");
      segment.uses.push(create(PackUseSchema, { ...use, pack, packPages, hashes }));
      file.packs.push(pack);
      file.dataBytes += BigInt(use.hashes.length * PAGE_BYTES);
    }
    const bytes = toBinary(SegmentSchema, segment);
    file.segments.push(await this.#put(bytes, bytes));
  }

  #place(page: Buffer, number: number, uses: Map<Pack, Use>): void {
    const whole = hash("sha256", page, "buffer");
    const digest = whole.toString("latin1", 0, HASH_BYTES);
    let place = this.#known.get(digest);
    if (!place) {
      if (this.#pack.pages === 0) this.#content = Buffer.allocUnsafe(PACK_PAGES * PAGE_BYTES);
      place = { pack: this.#pack, slot: this.#pack.pages++ };
      page.copy(this.#content, place.slot * PAGE_BYTES);
      this.#hashes.push(whole);
      if (this.#known.size < MAX_KNOWN_PAGES) this.#known.set(digest, place);
    }
    const use = uses.get(place.pack) ?? { pages: [], slots: [], lengths: [], hashes: [] };
    uses.set(place.pack, use);
    use.hashes.push(digest);
    addToRuns(use, number, place.slot);
  }

  async #sendPack(): Promise<void> {
    const [pack, hashes] = [this.#pack, Buffer.concat(this.#hashes)];
    [this.#pack, this.#hashes] = [{ name: "", pages: 0 }, []];
    pack.name = await this.#put(this.#content.subarray(0, pack.pages * PAGE_BYTES), hashes);
  }

  async #put(content: Uint8Array, identity: string | Uint8Array): Promise<string> {
    while (this.#sending.size >= MAX_SENDING) await Promise.race(this.#sending);
    if (this.#failure) throw this.#failure;
    const name = `objects/${this.generation}/${this.bucket.key.nameOf(identity)}`;
    const sending = this.bucket
      .put(name, content, this.signal)
      .catch((error) => {
        this.#failure ??= error;
      })
      .finally(() => this.#sending.delete(sending));
    this.#sending.add(sending);
    return name;
  }
}
