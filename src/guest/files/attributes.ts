// Extended attributes in the `user.` namespace, which are the only ones that a client sees.

import { Code } from "@connectrpc/connect";
import { hasErrno } from "../../core/errors.js";
import { orNothing, statusError } from "../errors.js";
import { libc } from "../kernel/libc.js";

const NAMESPACE = "user.";
const MAX_BYTES = 8 << 10;
/** The kernel's limit for a value, and for the list of names. */
const BUFFER_BYTES = 64 << 10;

let buffer: Buffer | undefined;

export function setAttributes(fd: number, path: string, attributes: Record<string, string>): void {
  for (const [name, text] of Object.entries(attributes)) {
    const value = Buffer.from(text);
    try {
      libc.setAttribute(fd, NAMESPACE + name, value, value.length, 0);
    } catch (error) {
      if (!hasErrno(error, "ENOTSUP", "EOPNOTSUPP")) throw error;
      const message = `The file system of "${path}" keeps no extended attributes, so the file is unchanged. Write it without them, or use a later gVisor or the microvm runtime.`;
      throw statusError(Code.FailedPrecondition, message);
    }
  }
}

/** What cannot be read is left out, since many file systems have no attributes at all. */
export function attributesOf(location: string | Buffer): Record<string, string> {
  const path = Buffer.concat([Buffer.from(location), Buffer.alloc(1)]);
  const names = read((into) => libc.listAttributes(path, into, into.length))?.split("\0") ?? [];
  const found: [string, string][] = [];
  let leftBytes = MAX_BYTES;
  for (const name of names.filter((it) => it.startsWith(NAMESPACE))) {
    const value = read((into) => libc.getAttribute(path, name, into, into.length));
    if (value === undefined) continue;
    leftBytes -= Buffer.byteLength(name + value);
    if (leftBytes < 0) break;
    found.push([name.slice(NAMESPACE.length), value]);
  }
  return Object.fromEntries(found);
}

function read(fill: (into: Buffer) => number): string | undefined {
  buffer ??= Buffer.allocUnsafeSlow(BUFFER_BYTES);
  const into = buffer;
  return orNothing(() => into.toString("utf8", 0, fill(into)));
}
