// Writes an instance's files on this host. No method follows a symlink at the path that it is
// given, because an earlier copy may have left that there.

import { randomUUID } from "node:crypto";
import { setMaxListeners } from "node:events";
import {
  chmodSync,
  closeSync,
  fchmodSync,
  fchownSync,
  fsync,
  lstatSync,
  mkdirSync,
  openSync,
  renameSync,
  rmSync,
  type Stats,
  symlinkSync,
  writeFileSync,
} from "node:fs";
import { dirname } from "node:path";
import { promisify } from "node:util";
import { anyOf, canceled } from "../../client/aborts.js";
import { refusal } from "./copy.js";

/** The guest is not trusted with the setuid, setgid and sticky bits. The umask applies as well. */
const SAFE_BITS = 0o777;
const OWNER_BITS = 0o700;

export class LocalWriter {
  readonly #signal: AbortSignal;
  /** New folders that are to be read-only once they are filled, the last one first. */
  readonly #toLock: { path: string; mode: number }[] = [];

  /** An abort removes the temporary files at once, so that the caller may exit right after it. */
  constructor(stop: AbortSignal | undefined) {
    this.#signal = anyOf(stop);
    setMaxListeners(0, this.#signal);
  }

  /** Nothing here can replace a folder, so it stays one for the rest of the copy. */
  folder(path: string, mode: number): void {
    const old = lstatSync(path, { throwIfNoEntry: false });
    if (old?.isDirectory()) return;
    if (old) {
      const what = old.isSymbolicLink() ? "a symlink" : "a file";
      throw refusal(`"${path}" is ${what}, where the copy has a folder. Remove it first.`);
    }
    mkdirSync(path, (mode & SAFE_BITS) | OWNER_BITS);
    if ((mode & OWNER_BITS) !== OWNER_BITS) this.#toLock.unshift({ path, mode });
  }

  symlink(path: string, target: string): Promise<void> {
    return this.#replace(path, async (draft) => symlinkSync(target, draft));
  }

  file(path: string, mode: number, content: AsyncIterable<Buffer>): Promise<void> {
    return this.#replace(path, async (draft, old) => {
      const fd = openSync(draft, "wx", old ? 0o600 : mode & SAFE_BITS);
      try {
        // Only root may give a file away. For anyone else it becomes their own.
        if (old && process.getuid?.() === 0) fchownSync(fd, old.uid, old.gid);
        if (old) fchmodSync(fd, old.mode & SAFE_BITS);
        for await (const chunk of content) writeFileSync(fd, chunk);
        // A power cut must not take both the old content and the new.
        if (old) await promisify(fsync)(fd);
      } finally {
        closeSync(fd);
      }
    });
  }

  /** Gives the new folders their final modes. */
  finish(): void {
    for (const { path, mode } of this.#toLock) {
      chmodSync(path, lstatSync(path).mode & (mode | ~OWNER_BITS) & 0o7777);
    }
  }

  /** Writes a temporary file beside the path, and renames it once it is complete. */
  async #replace(path: string, make: (draft: string, oldFile?: Stats) => Promise<void>) {
    const old = lstatSync(path, { throwIfNoEntry: false });
    if (old?.isDirectory()) {
      throw refusal(`"${path}" is a folder, where the copy has none. Remove it first.`);
    }
    const draft = `${dirname(path)}/.barista-download-${randomUUID()}`;
    const discard = () => rmSync(draft, { force: true });
    this.#signal.addEventListener("abort", discard);
    try {
      await make(draft, old?.isFile() ? old : undefined);
      renameSync(draft, path);
    } catch (error) {
      discard();
      throw this.#signal.aborted ? canceled(this.#signal) : error;
    } finally {
      this.#signal.removeEventListener("abort", discard);
    }
  }
}
