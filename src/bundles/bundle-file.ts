import { createHash } from "node:crypto";
import { createReadStream } from "node:fs";
import { chmod, copyFile, readFile, stat, writeFile } from "node:fs/promises";
import { syncPath } from "../host/files.js";

/** A copy of a host program in which some built-in paths are swapped for others of equal length. */
export interface PatchedFile {
  source: string;
  replace: Record<string, string>;
}

/** The path of a host file to copy, the content itself, or a copy with changes. */
export type BundleFile = string | Uint8Array | PatchedFile;

/** The files of a bundle, by relative path. */
export type BundleFiles = Record<string, BundleFile>;

/** A key that changes whenever the file's content may have. It reads no host file. */
export async function fingerprintOf(file: BundleFile): Promise<string> {
  if (file instanceof Uint8Array) return sha256(file);
  const { source, replace } = typeof file === "string" ? { source: file, replace: {} } : file;
  const { dev, ino, size, mtimeNs, ctimeNs } = await stat(source, { bigint: true });
  return sha256([source, dev, ino, size, mtimeNs, ctimeNs, JSON.stringify(replace)].join("\0"));
}

/** Writes the file durably, for anyone to read and run, and returns the hash of what was written. */
export async function writeBundleFile(file: BundleFile, path: string): Promise<string> {
  if (typeof file === "string") await copyFile(file, path);
  else await writeFile(path, file instanceof Uint8Array ? file : await patched(file));
  await chmod(path, 0o555);
  await syncPath(path);
  const hash = createHash("sha256");
  for await (const chunk of createReadStream(path, { highWaterMark: 1 << 20 })) hash.update(chunk);
  return hash.digest("hex");
}

export function sha256(data: string | Uint8Array): string {
  return createHash("sha256").update(data).digest("hex");
}

async function patched({ source, replace }: PatchedFile): Promise<Buffer> {
  const content = await readFile(source);
  for (const [from, to] of Object.entries(replace)) {
    if (Buffer.byteLength(from) !== Buffer.byteLength(to)) {
      throw new Error(`"${to}" cannot replace "${from}" in ${source}: their lengths differ.`);
    }
    for (let at = content.indexOf(from); at >= 0; at = content.indexOf(from, at + 1)) {
      content.write(to, at);
    }
  }
  return content;
}
