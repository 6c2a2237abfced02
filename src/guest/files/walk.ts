import { type Dir, opendirSync } from "node:fs";
import { setImmediate } from "node:timers/promises";
import { hasErrno } from "../../core/errors.js";

const STEPS_PER_TURN = 100;

export interface Step {
  /** Relative to the root. A name need not be UTF-8, so each character stands for one byte. */
  path: string;
  isDir: boolean;
  /** A folder comes twice: before it is opened, and again after all that it holds. */
  leaving: boolean;
}

export const bytesOf = (path: string): Buffer => Buffer.from(path, "latin1");

export const joined = (folder: string, name: string): string =>
  folder ? `${folder}/${name}` : name;

/** The path of a step, for a system call. */
export function below(root: string, path: string): Buffer {
  return Buffer.concat([Buffer.from(`${root}/`), bytesOf(path)]);
}

/** Gives nothing if the workload has meanwhile removed or replaced what `look` is after. */
export function unlessGone<T>(look: () => T): T | undefined {
  try {
    return look();
  } catch (error) {
    if (hasErrno(error, "ENOENT", "ENOTDIR")) return undefined;
    throw error;
  }
}

/**
 * Goes through what the folder `start` below `root` holds, and follows no symlink in it. It keeps one
 * open folder for each level and lets other calls run, so a tree may have any size.
 */
export async function* walk(
  root: string,
  start: string,
  depth: number,
  closed: AbortSignal,
): AsyncGenerator<Step> {
  const open: { path: string; dir: Dir }[] = [];
  const enter = (path: string) => {
    const dir = unlessGone(() => opendirSync(below(root, path), { encoding: "latin1" }));
    if (dir) open.push({ path, dir });
  };
  try {
    enter(start);
    for (let steps = 1, folder = open.at(-1); folder; steps++, folder = open.at(-1)) {
      if (steps % STEPS_PER_TURN === 0) await setImmediate();
      closed.throwIfAborted();
      const { dir } = folder;
      const entry = unlessGone(() => dir.readSync());
      if (entry) {
        const path = joined(folder.path, entry.name);
        yield { path, isDir: entry.isDirectory(), leaving: false };
        if (entry.isDirectory() && open.length < depth) enter(path);
      } else {
        open.pop()?.dir.closeSync();
        if (open.length > 0) yield { path: folder.path, isDir: true, leaving: true };
      }
    }
  } finally {
    for (const { dir } of open) dir.closeSync();
  }
}
