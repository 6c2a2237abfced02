// Puts on this host what an instance has sent. None of it follows a symlink at the path that it is
// given, since an earlier copy may have left that there.

import { randomUUID } from "node:crypto";
import {
  chmodSync,
  closeSync,
  fchmodSync,
  fchownSync,
  fsyncSync,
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
import { exitCodeFor } from "../core/exit-code.js";
import { refusal } from "./copy.js";

/** The guest is not trusted with the setuid, setgid and sticky bits. The umask applies as well. */
const SAFE_BITS = 0o777;
const OWNER_BITS = 0o700;

export class LocalWriter {
  readonly #drafts = new Set<string>();
  /** New folders that their owner may not fill, the last one first. */
  readonly #toLock: { path: string; mode: number }[] = [];

  constructor() {
    for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"] as const) {
      process.once(signal, () => {
        for (const draft of this.#drafts) rmSync(draft, { force: true });
        process.exit(exitCodeFor(signal));
      });
    }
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
        if (old) fsyncSync(fd);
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

  /** Makes a draft beside the path, which takes the path's place only once it is whole. */
  async #replace(path: string, make: (draft: string, oldFile?: Stats) => Promise<void>) {
    const old = lstatSync(path, { throwIfNoEntry: false });
    if (old?.isDirectory()) {
      throw refusal(`"${path}" is a folder, where the copy has none. Remove it first.`);
    }
    const draft = `${dirname(path)}/.barista-download-${randomUUID()}`;
    this.#drafts.add(draft);
    try {
      await make(draft, old?.isFile() ? old : undefined);
      renameSync(draft, path);
    } catch (error) {
      rmSync(draft, { force: true });
      throw error;
    } finally {
      this.#drafts.delete(draft);
    }
  }
}
