import { existsSync } from "node:fs";
import { chmod, link, mkdir, rename, writeFile } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import pLimit from "p-limit";
import { invalid } from "../core/errors.js";
import { namesIn, readIfPresent, remove, renameDurably, syncPath } from "../host/files.js";
import {
  type BundleFiles,
  fingerprintOf,
  hashInPlace,
  sha256,
  writeBundleFile,
} from "./bundle-file.js";

const FORMAT = 1;
const MANIFEST = "bundle.json";
/** Content hashes by fingerprint. Losing it costs only time. */
const HASH_CACHE = "hashes.json";
const MAX_CACHED_HASHES = 1024;
/** Holds a bundle that is being made or removed, so that no ref ever names half of one. */
const SCRATCH = "scratch";
const REF = /^[0-9a-f]{64}$/;

type Hashes = Record<string, string>;

/**
 * Folders of programs, each named by a hash of its paths and contents and never changed, so that an
 * upgrade of the host leaves a paused instance what it was started with. A folder has one store.
 */
export class BundleStore {
  readonly #dir: string;
  readonly #inTurn = pLimit(1);

  constructor(dir: string) {
    this.#dir = resolve(dir);
  }

  /** Returns the bundle's ref once it is durable. Files that were added before are not read. */
  add(files: BundleFiles): Promise<string> {
    return this.#inTurn(async () => {
      const cache = await readHashes(join(this.#dir, HASH_CACHE));
      // A file that was only touched must take no room, or a node could not start on a full disk.
      const hashOf = (await this.list()).length > 0 ? hashInPlace : () => undefined;
      const wanted = await Promise.all(
        Object.entries(files).map(async ([path, file]) => {
          checkPath(path);
          const fingerprint = await fingerprintOf(file);
          return {
            path,
            file,
            fingerprint,
            hash: cache[fingerprint] ?? (await hashOf(file)) ?? "",
          };
        }),
      );
      const known = refOf(wanted);
      if (this.has(known)) return this.#remember(cache, wanted).then(() => known);

      const draft = await this.#emptyScratch();
      try {
        const folders = await makeFolders(draft, Object.keys(files));
        const stored = await this.#storedFiles();
        for (const entry of wanted) {
          const twin = stored.get(entry.hash);
          if (twin) await link(twin, join(draft, entry.path));
          else entry.hash = await writeBundleFile(entry.file, join(draft, entry.path));
        }
        const ref = await writeBundleFile(Buffer.from(manifestOf(wanted)), join(draft, MANIFEST));
        for (const folder of folders) await syncPath(folder);
        if (!this.has(ref)) await renameDurably(draft, this.path(ref));
        await syncPath(dirname(this.#dir));
        await this.#remember(cache, wanted);
        return ref;
      } finally {
        await remove(draft);
      }
    });
  }

  path(ref: string): string {
    if (!REF.test(ref)) throw invalid(`"${ref}" is not a bundle ref. A ref is 64 hex digits.`);
    return join(this.#dir, ref);
  }

  /** The paths of a bundle's files within it. */
  async pathsIn(ref: string): Promise<string[]> {
    return Object.keys(await readHashes(join(this.path(ref), MANIFEST)));
  }

  has(ref: string): boolean {
    return REF.test(ref) && existsSync(this.path(ref));
  }

  async list(): Promise<string[]> {
    return (await namesIn(this.#dir)).filter((name) => REF.test(name)).sort();
  }

  /** A bundle that is already gone counts as removed. */
  remove(ref: string): Promise<void> {
    return this.#inTurn(async () => {
      if (!this.has(ref)) return;
      const scratch = await this.#emptyScratch();
      await rename(this.path(ref), scratch);
      await syncPath(this.#dir);
      await remove(scratch);
    });
  }

  /** The cache only saves time, so a failure to write it is passed over. */
  async #remember(cache: Hashes, files: { fingerprint: string; hash: string }[]): Promise<void> {
    if (files.every(({ fingerprint }) => cache[fingerprint])) return;
    for (const { fingerprint, hash } of files) {
      delete cache[fingerprint];
      cache[fingerprint] = hash;
    }
    const hashes = Object.fromEntries(Object.entries(cache).slice(-MAX_CACHED_HASHES));
    await writeFile(join(this.#dir, HASH_CACHE), JSON.stringify({ hashes })).catch(() => {});
  }

  /** Clears away whatever a crash left there. */
  async #emptyScratch(): Promise<string> {
    const scratch = join(this.#dir, SCRATCH);
    await remove(scratch);
    return scratch;
  }

  /** Where the store already holds each content, by its hash. */
  async #storedFiles(): Promise<Map<string, string>> {
    const stored = new Map<string, string>();
    for (const ref of await this.list()) {
      const hashes = await readHashes(join(this.path(ref), MANIFEST));
      for (const [path, hash] of Object.entries(hashes))
        stored.set(hash, join(this.path(ref), path));
    }
    return stored;
  }
}

/** The ref of a bundle whose files have these SHA-256 hashes. */
export function refOf(files: { path: string; hash: string }[]): string {
  return sha256(manifestOf(files));
}

/** A bundle's ref is the hash of this text. */
function manifestOf(files: { path: string; hash: string }[]): string {
  const sorted = files.toSorted((a, b) => (a.path < b.path ? -1 : 1));
  const hashes = Object.fromEntries(sorted.map(({ path, hash }) => [path, hash]));
  return `${JSON.stringify({ format: FORMAT, hashes }, null, 2)}\n`;
}

/** Hashes only save work, so a file that is missing or torn has none. */
async function readHashes(path: string): Promise<Hashes> {
  try {
    return JSON.parse((await readIfPresent(path)) ?? "").hashes ?? {};
  } catch {
    return {};
  }
}

/** Makes the folders that hold these paths, open to all whatever the umask, and lists them. */
async function makeFolders(root: string, paths: string[]): Promise<Set<string>> {
  const folders = new Set([root]);
  for (const path of paths) {
    for (let dir = dirname(path); dir !== "."; dir = dirname(dir)) folders.add(join(root, dir));
  }
  for (const folder of folders) await mkdir(folder, { recursive: true });
  for (const folder of folders) await chmod(folder, 0o755);
  return folders;
}

function checkPath(path: string): void {
  if (path === MANIFEST || path.split("/").some((part) => ["", ".", ".."].includes(part))) {
    throw invalid(`A bundle cannot hold "${path}". Give a plain relative path.`);
  }
}
