// From a file to its recipe. It goes by page, because pages shift from one memory image to the next.

import { hash } from "node:crypto";
import { closeSync, fstatSync, mkdirSync, openSync } from "node:fs";
import { basename } from "node:path";
import { crc32 } from "node:zlib";
import { create } from "@bufbuild/protobuf";
import {
  type RecipePart,
  RecipePartSchema,
  RecipeSchema,
} from "../../gen/barista/journal/v1/pages_pb.js";
import { readClaimed } from "../../host/claimed-file.js";
import { readPart } from "./expand.js";
import { Damage, FORMAT, frame, readAt } from "./framing.js";
import { checkRoom, type Job } from "./job.js";
import { nextData } from "./native.js";
import { BLOCK_PAGES, type Entry, PACK_PAGES, PAGE_BYTES, writePack } from "./pack.js";
import { PageIndex } from "./page-index.js";
import { withParity } from "./parity.js";

const CHUNK_BYTES = 1 << 20;
const ZERO_PAGE = Buffer.alloc(PAGE_BYTES);
/** A further try stores anew what the last one found damaged. */
const MAX_TRIES = 3;

/**
 * Stores the pages of a file that are new, and returns its recipe, which has been read back and
 * compared with the file. A file that does not match `checksum` is refused.
 */
export function compact(job: Job, path: string, checksum: number | undefined): Uint8Array {
  mkdirSync(job.dir, { recursive: true, mode: 0o700 });
  const fd = openSync(path, "r");
  try {
    return PageIndex.with(job, (index) => {
      const { size } = fstatSync(fd);
      for (let tries = 0; tries < MAX_TRIES; tries++) {
        const writer = new RecipeWriter(job, index);
        const found = readPages(job, fd, size, checksum !== undefined, writer);
        if (found !== checksum) throw new Damage(`${basename(path)} does not match its checksum`);
        const parts = writer.finish();
        const damaged = parts.filter((part) => !matchesFile(job, part, fd));
        for (const { pack } of damaged) index.distrust(pack);
        if (damaged.length > 0) continue;
        const recipe = create(RecipeSchema, { format: FORMAT, sizeBytes: BigInt(size), parts });
        return withParity(frame(RecipeSchema, recipe));
      }
      throw new Error(`The pages of ${path} do not read back as they were written.`);
    });
  } finally {
    closeSync(fd);
  }
}

/** Hands over each page that is not zeros. Holes are read only for the sake of a checksum. */
function readPages(job: Job, fd: number, size: number, wantsSum: boolean, writer: RecipeWriter) {
  const chunk = Buffer.alloc(CHUNK_BYTES);
  let sum = 0;
  for (let offset = 0; offset < size; offset += CHUNK_BYTES) {
    job.throttle();
    if (!wantsSum) {
      const data = nextData(fd, offset);
      if (data === undefined) break;
      offset = data - (data % PAGE_BYTES);
    }
    readAt(fd, offset, chunk);
    if (wantsSum) sum = crc32(chunk.subarray(0, size - offset), sum);
    for (let at = 0; at < CHUNK_BYTES; at += PAGE_BYTES) {
      const page = chunk.subarray(at, at + PAGE_BYTES);
      if (!page.equals(ZERO_PAGE)) writer.add((offset + at) / PAGE_BYTES, page);
    }
  }
  return wantsSum ? sum : undefined;
}

function matchesFile(job: Job, part: RecipePart, fd: number): boolean {
  const original = Buffer.alloc(BLOCK_PAGES * PAGE_BYTES);
  let matches = true;
  try {
    readPart(job, part, (offset, data) => {
      matches &&= data.equals(readAt(fd, offset, original.subarray(0, data.length)));
    });
  } catch (error) {
    if (!(error instanceof Damage)) throw error;
    job.report(error.message);
    return false;
  }
  return matches;
}

/** Finds a place for each page, in a pack that there is or in the one that it is filling. */
class RecipeWriter {
  readonly #parts: RecipePart[] = [];
  readonly #partsByPack = new Map<string, RecipePart>();
  readonly #content = Buffer.allocUnsafe(PACK_PAGES * PAGE_BYTES);
  #entries = new Map<string, Entry>();
  #newPart = create(RecipePartSchema);

  constructor(
    private readonly job: Job,
    private readonly index: PageIndex,
  ) {}

  add(page: number, data: Buffer): void {
    const digest = hash("sha256", data, "buffer");
    const known = this.index.find(digest);
    if (known) {
      addToRuns(this.#partFor(known.pack), page, known.slot);
      return;
    }
    const key = digest.toString("latin1");
    const entry = this.#entries.get(key) ?? { slot: this.#entries.size, hash: digest };
    this.#entries.set(key, entry);
    data.copy(this.#content, entry.slot * PAGE_BYTES);
    addToRuns(this.#newPart, page, entry.slot);
    if (this.#entries.size === PACK_PAGES) this.#writePack();
  }

  finish(): RecipePart[] {
    if (this.#entries.size > 0) this.#writePack();
    return this.#parts;
  }

  #partFor(pack: string): RecipePart {
    return this.#partsByPack.get(pack) ?? this.#keep(create(RecipePartSchema, { pack }));
  }

  #keep(part: RecipePart): RecipePart {
    this.#parts.push(part);
    this.#partsByPack.set(part.pack, part);
    return part;
  }

  /** A file with the same id has the same pages or fewer, or is damaged, so this may replace it. */
  #writePack(): void {
    const entries = [...this.#entries.values()];
    const id = hash("sha256", Buffer.concat(entries.map((entry) => entry.hash)));
    const content = this.#content.subarray(0, entries.length * PAGE_BYTES);
    checkRoom(this.job.dir, content.length + readClaimed(this.job.claimedPath ?? ""));
    writePack(this.job, id, entries, content);
    this.index.add(id, entries);
    this.#keep({ ...this.#newPart, pack: id });
    this.#entries = new Map();
    this.#newPart = create(RecipePartSchema);
  }
}

/** Adds a page to the part's last run if it follows on, and else begins a run. */
export function addToRuns(
  { pages, slots, lengths }: Pick<RecipePart, "pages" | "slots" | "lengths">,
  page: number,
  slot: number,
): void {
  const length = lengths.at(-1) ?? 0;
  if (pages.at(-1) === page - length && slots.at(-1) === slot - length) {
    lengths[lengths.length - 1] = length + 1;
  } else {
    pages.push(page);
    slots.push(slot);
    lengths.push(1);
  }
}
