import { createReadStream, createWriteStream } from "node:fs";
import { mkdir, mkdtemp } from "node:fs/promises";
import { join } from "node:path";
import { pipeline } from "node:stream/promises";
import { createGzip } from "node:zlib";
import { remove } from "../../host/files.js";
import { run } from "../../host/programs.js";

const PACK_TIMEOUT_MS = 60 * 60_000;
const CHUNK_BYTES = 1 << 20;

/** Lends a new folder in `scratchDir`. From a pipe, the daemon could take half an upload for all of it. */
export async function inScratch<T>(scratchDir: string, work: (dir: string) => Promise<T>) {
  await mkdir(scratchDir, { recursive: true });
  const dir = await mkdtemp(join(scratchDir, "upload-"));
  return work(dir).finally(() => remove(dir));
}

/**
 * Writes a folder's content to a tar.gz archive, and the plain tar beside it. The daemon is close by,
 * so compressing would take longer than it saves.
 */
export async function pack(folder: string, workDir: string, signal: AbortSignal) {
  const [tar, gzipped] = [join(workDir, "files.tar"), join(workDir, "files.tar.gz")];
  const args = ["-c", "-f", tar, "--numeric-owner", "--xattrs", "--sort=name", "-C", folder, "."];
  await run("tar", args, { signal, timeoutMs: PACK_TIMEOUT_MS });
  const gzip = createGzip({ level: 0, chunkSize: CHUNK_BYTES });
  const input = createReadStream(tar, { highWaterMark: CHUNK_BYTES });
  await pipeline(input, gzip, createWriteStream(gzipped), { signal });
  return { tar, gzipped };
}
