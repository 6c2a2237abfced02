import { createHash } from "node:crypto";
import { createReadStream } from "node:fs";
import { chmod, copyFile, mkdir, readFile, stat, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { remove, syncPath } from "../host/files.js";
import { run } from "../host/programs.js";
import { COMPILER_ARGS, codeCacheOf } from "./code-cache.js";

const PACK_TIMEOUT_MS = 600_000;

/** A copy of a host program in which some built-in paths are swapped for others of equal length. */
export interface PatchedFile {
  source: string;
  replace: Record<string, string>;
}

/** Several files in one, such as a disk image. */
export interface PackedFile {
  files: BundleFiles;
  /** A program and its options. The path to write and the folder to pack are added to them. */
  packer: [string, ...string[]];
}

/** V8's code cache for the script at this path. */
export interface CodeCache {
  script: string;
}

/** The path of a host file to copy, the content itself, a copy with changes, a pack, or a cache. */
export type BundleFile = string | Uint8Array | PatchedFile | PackedFile | CodeCache;

/** The files of a bundle, by relative path. */
export type BundleFiles = Record<string, BundleFile>;

/** A key that changes whenever the file's content may have. It reads no host file. */
export async function fingerprintOf(file: BundleFile): Promise<string> {
  if (file instanceof Uint8Array) return sha256(file);
  if (typeof file === "object" && "packer" in file) {
    const parts = await Promise.all(Object.values(file.files).map(fingerprintOf));
    return sha256(JSON.stringify([file.packer, Object.keys(file.files), parts]));
  }
  if (typeof file === "object" && "script" in file) {
    const parts = await Promise.all([file.script, process.execPath].map(fingerprintOf));
    return sha256(JSON.stringify([COMPILER_ARGS, process.versions.v8, parts]));
  }
  const { source, replace } = typeof file === "string" ? { source: file, replace: {} } : file;
  const { dev, ino, size, mtimeNs, ctimeNs } = await stat(source, { bigint: true });
  return sha256([source, dev, ino, size, mtimeNs, ctimeNs, JSON.stringify(replace)].join("\0"));
}

/** Writes the file durably, for anyone to read and run, and returns the hash of what was written. */
export async function writeBundleFile(file: BundleFile, path: string): Promise<string> {
  await put(file, path);
  await syncPath(path);
  return hashOfPath(path);
}

/** The hash that the file would have, unless only writing it can tell. */
export async function hashInPlace(file: BundleFile): Promise<string | undefined> {
  if (typeof file === "string") return hashOfPath(file);
  return "packer" in file ? undefined : sha256(await contentOf(file));
}

async function hashOfPath(path: string): Promise<string> {
  const hash = createHash("sha256");
  for await (const chunk of createReadStream(path, { highWaterMark: 1 << 20 })) hash.update(chunk);
  return hash.digest("hex");
}

export function sha256(data: string | Uint8Array): string {
  return createHash("sha256").update(data).digest("hex");
}

/** Writes the files into a folder, for anyone to read and run. */
export async function writeFolder(files: BundleFiles, dir: string): Promise<void> {
  for (const [path, file] of Object.entries(files)) {
    await mkdir(dirname(join(dir, path)), { recursive: true });
    await put(file, join(dir, path));
  }
}

async function put(file: BundleFile, path: string): Promise<void> {
  if (typeof file === "string") await copyFile(file, path);
  else if ("packer" in file) await pack(file, path);
  else await writeFile(path, await contentOf(file));
  await chmod(path, 0o555);
}

async function contentOf(file: Uint8Array | PatchedFile | CodeCache): Promise<Uint8Array> {
  if (file instanceof Uint8Array) return file;
  return "script" in file ? codeCacheOf(file.script) : patched(file);
}

async function pack({ files, packer: [program, ...options] }: PackedFile, path: string) {
  const folder = `${path}.files`;
  await writeFolder(files, folder);
  await run(program, [...options, path, folder], { timeoutMs: PACK_TIMEOUT_MS });
  await remove(folder);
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
