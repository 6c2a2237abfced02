import { Readable } from "node:stream";
import { Code } from "@connectrpc/connect";
import { anyOf } from "../../client/aborts.js";
import type { CallOptions, Connection } from "../../client/connection.js";
import { noteChunk } from "../../core/bulk-heap.js";
import { CHUNK_BYTES } from "../../core/chunks.js";
import { BaristaError, messageOf } from "../../core/errors.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { wholeBigInt, wholeNumber } from "../whole-number.js";

export interface ReadOptions extends CallOptions {
  /** The first byte to read. The default is 0. */
  offset?: number;
  /** The most bytes to read. The default, and 0, read to the end. */
  limit?: number;
}

export interface ReadFileOptions extends ReadOptions {
  /** A file that gives more than this makes the call throw. The default is 64 MiB. */
  maxBytes?: number;
}

export interface WriteOptions extends CallOptions {
  /** Permission bits. The default keeps those of the file that is replaced, or else is 0o644. */
  mode?: number;
}

/** Text is written as UTF-8. A stream is read only as fast as the instance takes it. */
export type FileContent = string | Uint8Array | AsyncIterable<string | Uint8Array>;

export interface GuestFile {
  instanceId: string;
  path: string;
}

/** The stream ends only after the file's last byte, and fails otherwise. */
export function readStream(
  connection: Connection,
  file: GuestFile,
  options: ReadOptions,
): Readable {
  const offset = wholeBigInt("offset", options.offset);
  const limit = wholeBigInt("limit", options.limit);
  const left = new AbortController();
  const signal = anyOf(left.signal, options.signal);

  async function* chunks() {
    let isWhole = false;
    const request = { ...file, offset, limit, allowStopped: true };
    for await (const chunk of connection.rpc.readFile(request, { signal })) {
      noteChunk(chunk.data);
      if (chunk.data.length > 0) yield chunk.data;
      isWhole = chunk.eof;
    }
    if (isWhole) return;
    const message = `The download of "${file.path}" is incomplete. Check that the instance is running, and try again.`;
    throw new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.Unavailable });
  }

  // Readable.from would not hang up on a silent node until the pending read had returned.
  const source = chunks();
  return new Readable({
    read() {
      source.next().then(
        ({ value }) => this.push(value ?? null),
        (error) => this.destroy(error),
      );
    },
    destroy(error, done) {
      left.abort();
      done(error);
    },
  });
}

export async function readWhole(
  connection: Connection,
  file: GuestFile,
  { maxBytes = 64 << 20, ...options }: ReadFileOptions,
): Promise<Buffer> {
  const chunks: Buffer[] = [];
  let sizeBytes = 0;
  for await (const chunk of readStream(connection, file, options)) {
    sizeBytes += chunk.length;
    if (sizeBytes > maxBytes) {
      const message = `"${file.path}" has more than ${maxBytes} bytes. Raise maxBytes, or stream it with createReadStream().`;
      throw new BaristaError(ErrorReason.RESOURCES_EXHAUSTED, message);
    }
    chunks.push(chunk);
  }
  return Buffer.concat(chunks);
}

/** Gives the number of bytes written. A stream is destroyed when the call ends, in either way. */
export async function write(
  connection: Connection,
  file: GuestFile,
  content: FileContent,
  { mode, signal }: WriteOptions,
): Promise<number> {
  const source = asStream(content);
  let unreadable: unknown;
  // A stream may fail before its first read, as that of a missing file does.
  source.on("error", () => {});

  async function* pieces(): AsyncGenerator<Uint8Array> {
    try {
      for await (const piece of source)
        yield typeof piece === "string" ? Buffer.from(piece) : piece;
    } catch (caught) {
      unreadable = caught;
      throw caught;
    }
  }

  async function* frames(open: GuestFile & { mode: number }) {
    yield { frame: { case: "open", value: { ...open, endsWithCommit: true } } } as const;
    for await (const bytes of pieces()) {
      noteChunk(bytes);
      for (let at = 0; at < bytes.length; at += CHUNK_BYTES) {
        yield {
          frame: { case: "chunk", value: bytes.subarray(at, at + CHUNK_BYTES) },
        } as const;
      }
    }
    yield { frame: { case: "commit", value: true } } as const;
  }

  try {
    const open = { ...file, mode: wholeNumber("mode", mode) };
    return Number((await connection.rpc.writeFile(frames(open), { signal })).bytesWritten);
  } catch (caught) {
    if (!unreadable) throw caught;
    const message = `The content for "${file.path}" cannot be read (${messageOf(unreadable)}), so the file is unchanged.`;
    throw new BaristaError(ErrorReason.UNSPECIFIED, message, { cause: unreadable });
  } finally {
    source.destroy();
  }
}

function asStream(content: FileContent): Readable {
  if (content instanceof Readable) return content;
  const isWhole = typeof content === "string" || content instanceof Uint8Array;
  return Readable.from(isWhole ? [content] : content, { objectMode: false });
}
