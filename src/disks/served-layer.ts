import { closeSync, fdatasyncSync, openSync, readSync, writeSync } from "node:fs";
import { libc } from "../host/libc.js";
import { EMPTY_PAGE, hasBit, PAGE_BYTES, pageOffset, REGION_BLOCKS, setBit } from "./block-map.js";
import { hasMap } from "./chain.js";

/** FALLOC_FL_PUNCH_HOLE, with the FALLOC_FL_KEEP_SIZE that it requires. */
const PUNCH_HOLE = 0x03;

/**
 * One layer, as a disk's server has it open. A bit reaches the map in the file only once its block is
 * durable, and is never cleared. So whatever part of a write a crash keeps, the map is true.
 */
export class ServedLayer {
  private readonly fd: number;
  readonly #hasMap: boolean;
  /** By region. Each is read when it is first needed. */
  readonly #pages: Buffer[] = [];
  /** The regions with bits that may not be durable yet. */
  readonly #unsaved = new Set<number>();
  #hasUnsyncedData = false;
  #syncFailure: unknown;

  constructor(
    path: string,
    flags: "r" | "r+",
    private readonly sizeBytes: number,
  ) {
    this.fd = openSync(path, flags);
    this.#hasMap = hasMap(path);
  }

  get hasUnsavedBits(): boolean {
    return this.#unsaved.size > 0;
  }

  holds(block: number): boolean {
    if (!this.#hasMap) return true;
    return hasBit(this.#page(Math.floor(block / REGION_BLOCKS)), block % REGION_BLOCKS);
  }

  read(into: Buffer, offset: number): void {
    for (let at = 0; at < into.length; ) {
      const bytes = readSync(this.fd, into, at, into.length - at, offset + at);
      if (bytes === 0) throw new Error("A layer of the disk is cut short.");
      at += bytes;
    }
  }

  write(data: Buffer, offset: number): void {
    this.#hasUnsyncedData = true;
    this.#write(data, offset);
  }

  /** This gives room back, but can take a block first, to split an extent. */
  zero(offset: number, bytes: number): void {
    this.#hasUnsyncedData = true;
    libc().fallocate(this.fd, PUNCH_HOLE, offset, bytes);
  }

  /** Notes that these blocks, up to but not including `end`, have been written whole. */
  claim(first: number, end: number): void {
    for (let block = first; this.#hasMap && block < end; block++) {
      if (this.holds(block)) continue;
      const region = Math.floor(block / REGION_BLOCKS);
      if (this.#page(region) === EMPTY_PAGE) {
        // The page gets its room now, while the write can still wait for that.
        this.#write(EMPTY_PAGE, pageOffset(this.sizeBytes, region));
        this.#pages[region] = Buffer.alloc(PAGE_BYTES);
      }
      setBit(this.#page(region), block % REGION_BLOCKS);
      this.#unsaved.add(region);
    }
  }

  sync(): void {
    if (this.#syncFailure) throw this.#syncFailure;
    if (this.#hasUnsyncedData) this.#flush();
    if (this.#unsaved.size === 0) return;
    for (const region of this.#unsaved) {
      this.#write(this.#page(region), pageOffset(this.sizeBytes, region));
    }
    this.#flush();
    this.#unsaved.clear();
  }

  close(): void {
    closeSync(this.fd);
  }

  #flush(): void {
    try {
      fdatasyncSync(this.fd);
    } catch (cause) {
      // The kernel reports lost data only once. After a second try the map would claim that data.
      if (this.#unsaved.size > 0) this.#syncFailure = new Error("The host lost writes.", { cause });
      throw this.#syncFailure ?? cause;
    }
    this.#hasUnsyncedData = false;
  }

  #page(region: number): Buffer {
    this.#pages[region] ??= this.#readPage(region);
    return this.#pages[region];
  }

  #readPage(region: number): Buffer {
    const page = Buffer.allocUnsafeSlow(PAGE_BYTES);
    this.read(page, pageOffset(this.sizeBytes, region));
    return page.equals(EMPTY_PAGE) ? EMPTY_PAGE : page;
  }

  #write(data: Buffer, offset: number): void {
    for (let at = 0; at < data.length; ) {
      at += writeSync(this.fd, data, at, data.length - at, offset + at);
    }
  }
}
