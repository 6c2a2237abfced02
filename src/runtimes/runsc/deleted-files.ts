// A current gVisor saves a deleted file that a process still holds by reading all of it into memory.

import { readlink, stat } from "node:fs/promises";
import { basename, join } from "node:path";
import { BaristaError, messageOf } from "../../core/errors.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { namesIn, unlessMissing } from "../../host/files.js";
import type { RunDir } from "../local/run-dir.js";
import { TMPFS_FILE } from "./config.js";
import { largestLoan } from "./memory-loan.js";

/** gVisor makes an object of each byte as it writes or reads its state. */
const MEMORY_PER_BYTE = 40;

/**
 * The memory that a save needs for the deleted files of the disk that the guest holds. It throws if the
 * host cannot spare that.
 */
export async function bytesToSave(dir: RunDir): Promise<number> {
  const files = (await deletedFiles(dir)).filter(({ isTmpfs }) => !isTmpfs);
  const bytes = files.reduce((sum, { size }) => sum + size, 0);
  const mostBytes = largestLoan() / MEMORY_PER_BYTE;
  if (bytes <= mostBytes) return MEMORY_PER_BYTE * bytes;
  const [largest] = files.sort((a, b) => b.size - a.size);
  const mib = (amount: number) => Math.round(amount / 2 ** 20);
  throw new BaristaError(
    ErrorReason.RESOURCES_EXHAUSTED,
    `Processes hold ${mib(bytes)} MiB of deleted files, such as ${JSON.stringify(basename(largest?.path ?? ""))}, and gVisor can save ${mib(mostBytes)} MiB of those on this host. Try again when they are closed, or have them kept in /tmp.`,
  );
}

/** The size of the files in the large tmpfs. A memory image holds a copy of them. */
export async function tmpfsBytes(dir: RunDir): Promise<number> {
  return (await deletedFiles(dir)).find(({ isTmpfs }) => isTmpfs)?.allocatedBytes ?? 0;
}

/** The memory that a restore needs besides the guest's own. The files are in the kernel's state. */
export async function bytesToLoad(folder: string): Promise<number> {
  return MEMORY_PER_BYTE * (await stat(join(folder, "checkpoint.img"))).size;
}

/** Puts gVisor's words for the two kinds of deleted file that it cannot save into plain ones. */
export function explainDeletedFile(error: unknown): never {
  const gone = /gofer\.dentry\(\\*"\/?\d+\/(.*?)\\*"\)\.prepareSaveDead: invalidated/.exec(
    messageOf(error),
  )?.[1];
  if (gone !== undefined) {
    throw new BaristaError(
      ErrorReason.CAPABILITY_MISSING,
      `A process holds "${gone}" in a mount, which has been removed or replaced from outside, and gVisor cannot save that. End the process, or have it leave the folder, and try again.`,
    );
  }
  const path = /gofer\.dentry\("\/?(.*)"\)\.beforeSave: dead dentry.*synthetic=true/.exec(
    messageOf(error),
  )?.[1];
  if (path === undefined) throw error;
  throw new BaristaError(
    ErrorReason.CAPABILITY_MISSING,
    `A process holds the named pipe "/${path}", which was deleted, and gVisor cannot save that. End the process, or have it keep its pipe in /tmp, and try again.`,
  );
}

async function deletedFiles(dir: RunDir) {
  const folder = `/proc/${await dir.pid("sandbox")}/fd`;
  const found = await Promise.all(
    (await namesIn(folder)).map((fd) => ifDeleted(`${folder}/${fd}`)),
  );
  return [...new Map(found.flat().map((file) => [file.ino, file])).values()];
}

async function ifDeleted(link: string) {
  const path = /^(\/(?!memfd:).*) \(deleted\)$/s.exec(
    (await unlessMissing(readlink(link))) ?? "",
  )?.[1];
  const file = path ? await unlessMissing(stat(link)) : undefined;
  if (!file?.isFile()) return [];
  const isTmpfs = path?.endsWith(`/${TMPFS_FILE}`);
  return { path, isTmpfs, ino: file.ino, size: file.size, allocatedBytes: file.blocks * 512 };
}
