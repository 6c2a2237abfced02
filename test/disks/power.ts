// Says what a power cut could leave of a folder. Only a sync makes anything certain: of each file, any
// block may be as at its last sync or as it is now, and so may any name in the folder.
import {
  closeSync,
  fstatSync,
  ftruncateSync,
  mkdirSync,
  openSync,
  readdirSync,
  readlinkSync,
  readSync,
  statSync,
  writeSync,
} from "node:fs";
import { join } from "node:path";
import { BLOCK_BYTES, REGION_BYTES } from "../../src/disks/block-map.js";
import type { Random } from "../model/random.js";

/** The tests use only the last blocks of the disk, which lie on both sides of a region's end. */
export const BLOCKS = 24;
export const SIZE_BYTES = REGION_BYTES + (BLOCKS / 2) * BLOCK_BYTES;
export const START = SIZE_BYTES - BLOCKS * BLOCK_BYTES;

export interface Content {
  size: number;
  /** Of a layer, only the blocks in use and the map. */
  bytes: Buffer;
}

const startOf = (size: number) => (size >= SIZE_BYTES ? START : 0);

export function contentOf(fd: number): Content {
  const { size } = fstatSync(fd);
  const bytes = Buffer.alloc(size - startOf(size));
  readSync(fd, bytes, 0, bytes.length, startOf(size));
  return { size, bytes };
}

export class Power {
  /** Called before each sync takes effect. */
  onSync = () => {};
  /** Every file that was seen stays open, so that its number is not used again. */
  readonly #files = new Map<number, { fd: number; synced: Content }>();
  #syncedNames = new Map<string, number>();

  constructor(
    private readonly folder: string,
    private readonly random: Random,
  ) {}

  /** Stands in for fsync and fdatasync. */
  sync(fd: number): void {
    this.onSync();
    const found = fstatSync(fd);
    if (found.isFile()) {
      const file = this.#file(`/proc/self/fd/${fd}`);
      file.synced = contentOf(file.fd);
    } else if (readlinkSync(`/proc/self/fd/${fd}`) === this.folder)
      this.#syncedNames = this.#names();
  }

  /** Writes one possible outcome into a new folder. It has no holes where the tests read. */
  cut(to: string): void {
    const { random } = this;
    const names = this.#names();
    mkdirSync(to);
    for (const name of new Set([...names.keys(), ...this.#syncedNames.keys()])) {
      const file = this.#files.get(random.pick([names, this.#syncedNames]).get(name) ?? -1);
      if (!file) continue;
      const [now, then] = [contentOf(file.fd), file.synced];
      const chosen = random.pick([now, then]);
      const { size } = chosen;
      const bytes = Buffer.from(chosen.bytes);
      for (let at = 0; now.size === then.size && at < bytes.length; at += BLOCK_BYTES) {
        random.pick([now, then]).bytes.copy(bytes, at, at, at + BLOCK_BYTES);
      }
      const fd = openSync(join(to, name), "wx");
      ftruncateSync(fd, size);
      writeSync(fd, bytes, 0, bytes.length, startOf(size));
      closeSync(fd);
    }
  }

  close(): void {
    for (const { fd } of this.#files.values()) closeSync(fd);
  }

  #names(): Map<string, number> {
    const names = new Map<string, number>();
    for (const name of readdirSync(this.folder)) {
      try {
        names.set(name, fstatSync(this.#file(join(this.folder, name)).fd).ino);
      } catch {
        // Another thread has just removed it.
      }
    }
    return names;
  }

  #file(path: string) {
    const { ino } = statSync(path);
    const file = this.#files.get(ino) ?? {
      fd: openSync(path, "r"),
      synced: { size: 0, bytes: Buffer.alloc(0) },
    };
    this.#files.set(ino, file);
    return file;
  }
}
