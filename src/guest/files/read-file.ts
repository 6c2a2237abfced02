// File calls are synchronous and short. Asynchronous ones would start a pool of threads, which
// every later pause and resume would carry.
import { closeSync, constants, fstatSync, openSync, readSync, statSync } from "node:fs";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { timestampFromDate } from "@bufbuild/protobuf/wkt";
import { CHUNK_BYTES } from "../../core/chunks.js";
import { hasErrno } from "../../core/errors.js";
import type {
  Bootstrap,
  FileChunkSchema,
  ReadFileRequest,
  StatPathResponseSchema,
} from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { absolutePath, fileError, requirePlainFile } from "./paths.js";

/** A small file gets a small buffer, but its size is only a hint. */
const MIN_BUFFER_BYTES = 64 << 10;
/** No file is longer, and the kernel refuses a read that would pass the largest offset. */
const MAX_OFFSET = 1n << 62n;

/** Reads until the file gives no more, because those under /proc all claim to be empty. */
export async function* readFile(
  instance: Bootstrap,
  { path: given, offset, limit }: ReadFileRequest,
): AsyncGenerator<MessageInitShape<typeof FileChunkSchema>> {
  const path = absolutePath(instance, given);
  let fd: number | undefined;
  try {
    // Merely opening a device can act on it, and the path may change between the two looks.
    requirePlainFile(statSync(path), path);
    fd = openSync(path, constants.O_RDONLY | constants.O_NONBLOCK | constants.O_NOCTTY);
    const stat = fstatSync(fd);
    requirePlainFile(stat, path);
    // Each chunk is sent before the next is read, so one buffer serves them all.
    const buffer = Buffer.allocUnsafeSlow(Math.min(MIN_BUFFER_BYTES + stat.size, CHUNK_BYTES));
    const end = limit > 0n && offset + limit < MAX_OFFSET ? offset + limit : MAX_OFFSET;
    for (let position = offset; position < end; ) {
      const wantedBytes = Math.min(buffer.length, Number(end - position));
      const bytes = readSync(fd, buffer, 0, wantedBytes, position);
      if (bytes === 0) break;
      position += BigInt(bytes);
      yield { data: buffer.subarray(0, bytes) };
    }
  } catch (error) {
    throw fileError("read", path, error);
  } finally {
    if (fd !== undefined) closeSync(fd);
  }
  yield { eof: true };
}

/** Describes what a path leads to, through any symlinks. */
export function statPath(
  instance: Bootstrap,
  given: string,
): MessageInitShape<typeof StatPathResponseSchema> {
  const path = absolutePath(instance, given);
  try {
    const stat = statSync(path);
    return {
      exists: true,
      isDir: stat.isDirectory(),
      sizeBytes: BigInt(stat.size),
      mode: stat.mode & 0o7777,
      modifiedAt: timestampFromDate(stat.mtime),
    };
  } catch (error) {
    if (hasErrno(error, "ENOENT", "ENOTDIR")) return { exists: false };
    throw fileError("read", path, error);
  }
}
