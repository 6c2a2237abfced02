import { open, readdir, readFile, rename, rm, writeFile } from "node:fs/promises";
import { dirname } from "node:path";
import { hasErrno } from "../core/errors.js";

/** Makes a file's content, or a folder's list of names, survive a power cut. */
export async function syncPath(path: string): Promise<void> {
  const file = await open(path, "r");
  try {
    await file.sync();
  } finally {
    await file.close();
  }
}

/** Renames a file or folder whose content is already synced, and makes the new name durable. */
export async function renameDurably(from: string, to: string): Promise<void> {
  await rename(from, to);
  await syncPath(dirname(to));
}

/** Replaces a file in such a way that a power cut leaves either the old content or the new. */
export async function writeDurably(path: string, data: string | Uint8Array): Promise<void> {
  const draft = `${path}.draft`;
  await writeFile(draft, data, { mode: 0o600, flush: true });
  await renameDurably(draft, path);
}

/** Removes a file or a whole folder. One that is already gone counts as removed. */
export function remove(path: string): Promise<void> {
  return rm(path, { recursive: true, force: true });
}

/** Gives `undefined` in place of the error for a path that does not exist. */
export async function unlessMissing<T>(work: Promise<T>): Promise<T | undefined> {
  try {
    return await work;
  } catch (error) {
    if (hasErrno(error, "ENOENT", "ESRCH", "ENODEV")) return undefined;
    throw error;
  }
}

export function readIfPresent(path: string): Promise<string | undefined> {
  return unlessMissing(readFile(path, "utf8"));
}

/** The names in a folder. A folder that does not exist has none. */
export async function namesIn(dir: string): Promise<string[]> {
  return (await unlessMissing(readdir(dir))) ?? [];
}
