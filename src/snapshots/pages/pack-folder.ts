// A recipe refers to a pack by its id, which says what page belongs in each slot. A collection takes
// pages out of a pack, so one id has different files over time. A file's name is therefore the id and
// the SHA-256 of all of its bytes, the parity included: a name never means two contents.
//
// Release 0.1.0 named a file by the id alone. Such a file is read like any other until a scrub renames it.
import { hash } from "node:crypto";
import {
  closeSync,
  existsSync,
  fsyncSync,
  openSync,
  readdirSync,
  renameSync,
  rmSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";

const ID_LENGTH = 64;
const DRAFT = ".draft";

/** The number at the end is the format of the name and of the file. */
export const packName = (id: string, file: Buffer) => `${id}-${hash("sha256", file)}.pack1`;
export const isPackName = (name: string) => /^[\da-f]{64}(-[\da-f]{64}\.pack1)?$/.test(name);

/** The packs' files, as one job last listed them. An id has several only if a replacement was cut short. */
export class PackFolder {
  #listing?: Map<string, string[]>;

  constructor(private readonly dir: string) {}

  ids(): string[] {
    return [...this.#namesById().keys()];
  }

  namesOf(id: string): string[] {
    return this.#namesById().get(id) ?? [];
  }

  /** Lists the folder again, and returns whether another job has replaced this pack's file. */
  wasReplaced(id: string): boolean {
    const before = this.namesOf(id).join();
    this.#listing = undefined;
    return this.namesOf(id).join() !== before;
  }

  /** Makes this the pack's only file. It must have every page of the pack that a recipe needs. */
  write(id: string, file: Buffer): void {
    const name = packName(id, file);
    const draft = join(this.dir, name + DRAFT);
    try {
      writeFileSync(draft, file, { mode: 0o600, flush: true });
      renameSync(draft, join(this.dir, name));
    } catch (error) {
      rmSync(draft, { force: true });
      throw error;
    }
    this.keepOnly(id, name);
  }

  keepOnly(id: string, name: string): void {
    const others = this.namesOf(id).filter((it) => it !== name);
    // A power cut must not keep the removal and lose the new name.
    if (others.length > 0) this.#sync();
    for (const other of others) rmSync(join(this.dir, other));
    this.#namesById().set(id, [name]);
  }

  remove(id: string): void {
    for (const name of this.namesOf(id)) rmSync(join(this.dir, name));
    this.#namesById().delete(id);
  }

  removeDrafts(): void {
    const drafts = readdirSync(this.dir).filter((name) => name.endsWith(DRAFT));
    for (const name of drafts) rmSync(join(this.dir, name));
  }

  #namesById(): Map<string, string[]> {
    if (this.#listing) return this.#listing;
    const listing = new Map<string, string[]>();
    for (const name of existsSync(this.dir) ? readdirSync(this.dir).filter(isPackName) : []) {
      const id = name.slice(0, ID_LENGTH);
      listing.set(id, [...(listing.get(id) ?? []), name]);
    }
    this.#listing = listing;
    return listing;
  }

  #sync(): void {
    const fd = openSync(this.dir, "r");
    try {
      fsyncSync(fd);
    } finally {
      closeSync(fd);
    }
  }
}
