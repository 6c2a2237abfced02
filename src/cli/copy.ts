// One file, into or out of an instance.
import { randomUUID } from "node:crypto";
import { createWriteStream, rmSync, type Stats } from "node:fs";
import { open, realpath, rename, rm, stat, writeFile } from "node:fs/promises";
import { basename, dirname } from "node:path";
import { pipeline } from "node:stream/promises";
import { getSystemErrorMap } from "node:util";
import { Code } from "@connectrpc/connect";
import { BaristaError, hasErrno, notFound } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { InstanceHandle } from "../sdk/index.js";
import { exitCodeFor } from "./failure.js";

export interface Copied {
  /** The file that was written. */
  path: string;
  bytes: number;
}

export async function upload(instance: InstanceHandle, from: string, to: string): Promise<Copied> {
  const file = await locally("read", from, open(from));
  try {
    const source = await file.stat();
    if (source.isDirectory()) throw folderRefusal(from);
    const path = fileIn(to, (await instance.files.stat(to)).isDir, from);
    // The mode of a pipe says nothing about what comes through it.
    const mode = source.isFile() ? source.mode & 0o7777 : undefined;
    const content = file.createReadStream({ highWaterMark: 256 << 10 });
    return { path, bytes: await instance.files.writeFile(path, content, { mode }) };
  } finally {
    await file.close();
  }
}

export async function download(
  instance: InstanceHandle,
  from: string,
  to: string,
): Promise<Copied> {
  const source = await instance.files.stat(from);
  if (!source.exists) throw notFound(`The instance has no "${from}". Check the path.`);
  if (source.isDir) throw folderRefusal(from);
  const path = fileIn(to, !!(await statIfPresent(to))?.isDirectory(), from);
  const old = await statIfPresent(path);

  let bytes = 0;
  async function* content() {
    for await (const chunk of instance.files.createReadStream(from)) {
      bytes += chunk.length;
      yield chunk;
    }
  }
  // A device or a pipe, such as /dev/stdout, must be written to and never replaced.
  const written =
    old && !old.isFile()
      ? pipeline(content, createWriteStream(path))
      : replace(old ? await realpath(path) : path, content(), old, source.mode);
  await locally("write", path, written);
  return { path, bytes };
}

/** Fills a file beside the target, which takes the target's place only once it is whole. */
async function replace(
  path: string,
  content: AsyncIterable<Buffer>,
  old: Stats | undefined,
  mode: number,
) {
  const draft = `${dirname(path)}/.barista-download-${randomUUID()}`;
  for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"] as const) {
    process.once(signal, () => {
      rmSync(draft, { force: true });
      process.exit(exitCodeFor(signal));
    });
  }
  // The guest is not trusted with the setuid and setgid bits of a file on this host.
  const file = await open(draft, "wx", old ? 0o600 : mode & 0o777);
  try {
    if (old) {
      // Only root may give a file away. For anyone else it becomes their own.
      await file.chown(old.uid, old.gid).catch(() => {});
      await file.chmod(old.mode & 0o777);
    }
    await writeFile(file, content);
    await file.sync();
    await rename(draft, path);
  } finally {
    await file.close();
    await rm(draft, { force: true });
  }
}

function fileIn(destination: string, isFolder: boolean, source: string): string {
  if (isFolder) return `${destination.replace(/\/$/, "")}/${basename(source)}`;
  if (!destination.endsWith("/")) return destination;
  throw notFound(`There is no folder "${destination}". Create it first.`);
}

function statIfPresent(path: string): Promise<Stats | undefined> {
  const absent = (caught: unknown) =>
    hasErrno(caught, "ENOENT", "ENOTDIR") ? undefined : Promise.reject(caught);
  return locally("write", path, stat(path).catch(absent));
}

/** Words a failed system call with the user's path, where Node's message would name the draft. */
async function locally<T>(action: "read" | "write", path: string, work: Promise<T>): Promise<T> {
  try {
    return await work;
  } catch (caught) {
    const words = getSystemErrorMap().get((caught as NodeJS.ErrnoException).errno ?? 0)?.[1];
    if (!words) throw caught;
    const message = `Cannot ${action} the local file "${path}": ${words}. Check the path.`;
    const code = hasErrno(caught, "ENOENT") ? Code.NotFound : Code.FailedPrecondition;
    throw new BaristaError(ErrorReason.UNSPECIFIED, message, { code, cause: caught });
  }
}

function folderRefusal(path: string): BaristaError {
  const message = `"${path}" is a folder, and cp copies one file. For a folder, pipe tar through "barista exec".`;
  return new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.FailedPrecondition });
}
