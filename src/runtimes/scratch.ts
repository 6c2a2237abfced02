// Uploads to Docker and hypeman go by way of files. From a pipe, either could take half of one for the whole.
import { mkdir, mkdtemp } from "node:fs/promises";
import { join } from "node:path";
import { remove } from "../host/files.js";
import { run } from "../host/programs.js";

const TAR_TIMEOUT_MS = 60 * 60_000;

/** Runs work in a new folder under `scratchDir`, and removes that afterwards. */
export async function inScratch<T>(scratchDir: string, work: (dir: string) => Promise<T>) {
  await mkdir(scratchDir, { recursive: true, mode: 0o700 });
  const dir = await mkdtemp(join(scratchDir, "upload-"));
  return work(dir).finally(() => remove(dir));
}

export async function writeTar(folder: string, tar: string, signal: AbortSignal): Promise<void> {
  const args = ["-c", "-f", tar, "--numeric-owner", "--xattrs", "--sort=name", "-C", folder, "."];
  await run("tar", args, { signal, timeoutMs: TAR_TIMEOUT_MS });
}
