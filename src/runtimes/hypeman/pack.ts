import { createReadStream, createWriteStream } from "node:fs";
import { join } from "node:path";
import { pipeline } from "node:stream/promises";
import { createGzip } from "node:zlib";
import { writeTar } from "../scratch.js";

const CHUNK_BYTES = 1 << 20;

/**
 * Writes a folder's content to a tar.gz archive, and the plain tar beside it. The daemon is close by,
 * so compressing would take longer than it saves.
 */
export async function pack(folder: string, workDir: string, signal: AbortSignal) {
  const [tar, gzipped] = [join(workDir, "files.tar"), join(workDir, "files.tar.gz")];
  await writeTar(folder, tar, signal);
  const gzip = createGzip({ level: 0, chunkSize: CHUNK_BYTES });
  const input = createReadStream(tar, { highWaterMark: CHUNK_BYTES });
  await pipeline(input, gzip, createWriteStream(gzipped), { signal });
  return { tar, gzipped };
}
