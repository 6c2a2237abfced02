import { mkdir, mkdtemp } from "node:fs/promises";
import { join } from "node:path";
import { remove } from "../../host/files.js";
import { run } from "../../host/programs.js";

const PACK_TIMEOUT_MS = 60 * 60_000;

/** Lends a new folder in `scratchDir`. From a pipe, the daemon could take half an upload for all of it. */
export async function inScratch<T>(scratchDir: string, work: (dir: string) => Promise<T>) {
  await mkdir(scratchDir, { recursive: true });
  const dir = await mkdtemp(join(scratchDir, "upload-"));
  return work(dir).finally(() => remove(dir));
}

/** Writes a folder's content to a tar archive. */
export async function pack(folder: string, archive: string, flags: string[], signal: AbortSignal) {
  const args = ["-c", "-f", archive, "--numeric-owner", ...flags, "-C", folder, "."];
  await run("tar", args, { signal, timeoutMs: PACK_TIMEOUT_MS });
}
