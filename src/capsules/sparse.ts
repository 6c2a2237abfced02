// A file without its holes: its length, and then the offset, the length and the bytes of each stretch that has data.
import { createReadStream } from "node:fs";
import { open } from "node:fs/promises";
import { nextData } from "../snapshots/pages/native.js";
import { damaged } from "./manifest.js";
import { Reader } from "./reader.js";

const STRETCH_BYTES = 256 << 10;
const ZEROS = Buffer.alloc(STRETCH_BYTES);

function encoded(number: number): Buffer {
  const bytes = Buffer.alloc(8);
  bytes.writeBigUInt64BE(BigInt(number));
  return bytes;
}

export async function* withoutHoles(path: string): AsyncGenerator<Buffer> {
  const file = await open(path);
  try {
    const { size } = await file.stat();
    yield encoded(size);
    for (let at = 0; ; at += STRETCH_BYTES) {
      at = nextData(file.fd, at) ?? size;
      if (at >= size) return;
      const { buffer, bytesRead } = await file.read(
        Buffer.allocUnsafe(STRETCH_BYTES),
        0,
        STRETCH_BYTES,
        at,
      );
      const data = buffer.subarray(0, bytesRead);
      if (!data.equals(ZEROS.subarray(0, bytesRead)))
        yield* [encoded(at), encoded(bytesRead), data];
    }
  } finally {
    await file.close();
  }
}

/** Writes a new file, which the caller syncs, and gives its length. */
export async function withHoles(from: string, to: string, mostBytes: number, signal: AbortSignal) {
  const input = createReadStream(from, { highWaterMark: 4 * STRETCH_BYTES, signal });
  const reader = new Reader(input);
  const number = async () => Number((await reader.read(8)).readBigUInt64BE());
  const file = await open(to, "wx", 0o644);
  try {
    const size = await number();
    if (size > mostBytes) throw damaged("it has a file that is too large for its instance");
    await file.truncate(size);
    for (let end = 0; !(await reader.isAtEnd()); ) {
      let at = await number();
      const length = await number();
      if (at < end || at + length > size) throw damaged("it has data outside its file");
      for await (const piece of reader.take(length)) {
        const { bytesWritten } = await file.write(piece, 0, piece.length, at);
        if (bytesWritten < piece.length) throw new Error("The node's disk is full.");
        at += piece.length;
      }
      end = at;
    }
    return size;
  } finally {
    input.destroy();
    await file.close();
  }
}
