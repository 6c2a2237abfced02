import type { Readable } from "node:stream";
import { legacyHookDecode } from "@exodus/bytes/encoding-lite.js";
import { messageOf } from "../core/errors.js";
import { UsageError } from "./failure.js";

const MAX_BYTES = 1 << 20;

/** Reads a small text as an editor may have saved it. `name` says where it comes from. */
export async function readText(name: string, input: Readable): Promise<string> {
  const chunks: Buffer[] = [];
  let bytes = 0;
  try {
    for await (const chunk of input) {
      chunks.push(chunk);
      bytes += chunk.length;
      if (bytes > MAX_BYTES) break;
    }
  } catch (caught) {
    throw new UsageError(`${name} cannot be read: ${messageOf(caught)}`);
  }
  if (bytes > MAX_BYTES) throw new UsageError(`${name} is over 1 MiB. Give a smaller file.`);
  // This goes by the byte-order mark, as browsers do. Windows PowerShell writes UTF-16.
  return legacyHookDecode(Buffer.concat(chunks));
}
