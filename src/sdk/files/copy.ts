// What copies into and out of an instance have in common.

import { setMaxListeners } from "node:events";
import { basename } from "node:path";
import { getSystemErrorMap } from "node:util";
import { Code } from "@connectrpc/connect";
import { anyOf, canceled } from "../../client/aborts.js";
import { BaristaError, hasErrno, notFound } from "../../core/errors.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";

/** Enough to hide the round trips of small files. */
const CALLS_AT_ONCE = 16;

export interface Copied {
  /** The file or the folder that was written. */
  path: string;
  bytes: number;
  /** The paths of pipes, sockets and devices, which have no content to copy. */
  skipped: string[];
}

/** Where a copy goes: into a destination that is a folder, unless the source is `DIR/.`. */
export function targetOf(
  source: { path: string; isDir: boolean },
  destination: { path: string; exists: boolean; isDir: boolean },
): string {
  const { path } = destination;
  if (destination.isDir) {
    const name = basename(source.path);
    return /^\.{0,2}$/.test(name) ? path : inside(path, name);
  }
  if (source.isDir && destination.exists) {
    throw refusal(
      `"${path}" is not a folder, so a folder cannot be copied to it. Name another path.`,
    );
  }
  if (source.isDir || !path.endsWith("/")) return path;
  throw notFound(`There is no folder "${path}". Create it first.`);
}

/** Unlike `join`, it leaves `..` alone, which may follow a symlink. */
export function inside(folder: string, name: string): string {
  return `${folder.replace(/\/+$/, "")}/${name}`;
}

/** Runs several jobs at once, and takes more only as they end. The first failure ends them all. */
export async function inParallel<T>(
  stop: AbortSignal | undefined,
  items: (signal: AbortSignal) => AsyncGenerator<T>,
  work: (item: T, signal: AbortSignal) => Promise<void>,
): Promise<void> {
  const failed = new AbortController();
  const signal = anyOf(failed.signal, stop);
  setMaxListeners(0, signal);
  const queue = items(signal);
  const worker = async () => {
    try {
      for (let next = await queue.next(); !next.done; next = await queue.next()) {
        if (signal.aborted) throw canceled(signal);
        await work(next.value, signal);
      }
    } catch (caught) {
      failed.abort(caught);
    }
  };
  await Promise.all(Array.from({ length: CALLS_AT_ONCE }, worker));
  failed.signal.throwIfAborted();
}

/** Fails a copy that had to leave something out, once the rest is done. */
export function refuseGarbled([first, ...rest]: string[]): void {
  if (first === undefined) return;
  const others = rest.length > 0 ? ` and ${rest.length} more` : "";
  throw refusal(
    `All was copied but "${first}"${others}, because a name or a symlink's target is not UTF-8. Rename it, and copy again.`,
  );
}

/** Reports a failed system call with the user's path. Node's message would name the temporary file. */
export async function locally<T>(
  action: "read" | "write",
  path: string,
  work: () => T | Promise<T>,
): Promise<T> {
  try {
    return await work();
  } catch (caught) {
    const words = getSystemErrorMap().get((caught as NodeJS.ErrnoException).errno ?? 0)?.[1];
    if (!words) throw caught;
    const message = `Cannot ${action} the local path "${path}": ${words}. Check the path.`;
    const code = hasErrno(caught, "ENOENT") ? Code.NotFound : Code.FailedPrecondition;
    throw new BaristaError(ErrorReason.UNSPECIFIED, message, { code, cause: caught });
  }
}

export function refusal(message: string): BaristaError {
  return new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.FailedPrecondition });
}
