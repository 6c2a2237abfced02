// Gives a model a file in pieces that fit its context.
import type { InstanceHandle } from "../sdk/index.js";

export const PAGE_BYTES = 20_000;

const isContinuation = (byte = 0) => (byte & 0xc0) === 0x80;

/** Up to `limit` bytes from an offset, without a part of a character at either end. `end` is where to go on. */
export async function readPage(
  box: InstanceHandle,
  path: string,
  offset: number,
  limit: number,
  signal: AbortSignal,
) {
  const bytes = await box.files.readFile(path, { offset, limit: limit + 1, signal });
  let [first, last] = [0, Math.min(bytes.length, limit)];
  while (offset > 0 && first < 3 && isContinuation(bytes[first])) first++;
  while (last > Math.max(first, limit - 3) && isContinuation(bytes[last])) last--;
  const page = bytes.subarray(first, last);
  return {
    text: page.toString(),
    isBinary: page.includes(0),
    end: offset + last,
    hasMore: bytes.length > last,
  };
}
