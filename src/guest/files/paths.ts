import { lstatSync, readlinkSync, type Stats, statSync } from "node:fs";
import { dirname, resolve } from "node:path";
import { getSystemErrorMap } from "node:util";
import { Code } from "@connectrpc/connect";
import { BaristaError, hasErrno, invalid, messageOf } from "../../core/errors.js";
import type { Bootstrap } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { statusError } from "../errors.js";

const MAX_SYMLINKS = 40;
const MAX_PATH_BYTES = 4095;

/** A path as the workload would read it. It is not tidied, because `..` may follow a symlink. */
export function absolutePath({ workdir }: Bootstrap, path: string): string {
  if (!path || path.includes("\0") || Buffer.byteLength(path) > MAX_PATH_BYTES) {
    throw invalid(`Give a path of 1 to ${MAX_PATH_BYTES} bytes, with no NUL byte in it.`);
  }
  return path.startsWith("/") ? path : `${resolve("/", workdir).replace(/\/$/, "")}/${path}`;
}

/** Anything but a plain file could hold up the agent, or never end. */
export function requirePlainFile(stat: Stats, path: string): void {
  if (stat.isFile()) return;
  const advice = stat.isDirectory()
    ? "is a folder. Name a file in it"
    : "is a pipe, a socket or a device. Reach it with a command instead";
  throw statusError(Code.FailedPrecondition, `"${path}" ${advice}.`);
}

/** A path for a call that acts on its last name, which a trailing slash would have it follow. */
export function namedPath(instance: Bootstrap, given: string): string {
  const path = absolutePath(instance, given).replace(/\/+$/, "");
  if (/(^|\/\.\.?)$/.test(path)) throw invalid(`"${given}" has no name at its end. Add one.`);
  return path;
}

export function requireFolder(path: string): void {
  if (statSync(path).isDirectory()) return;
  throw statusError(Code.FailedPrecondition, `"${path}" is not a folder. Name the one it is in.`);
}

type Action = "read" | "write" | "list" | "create" | "move" | "change" | "remove" | "watch";

/** The status for a failed system call. Node's own words would name a temporary file. */
export function fileError(action: Action, path: string, caught: unknown): BaristaError {
  if (caught instanceof BaristaError) return caught;
  const words = getSystemErrorMap().get((caught as NodeJS.ErrnoException).errno ?? 0)?.[1];
  const fail = (code: Code, advice: string) =>
    statusError(code, `Cannot ${action} "${path}": ${words ?? messageOf(caught)}. ${advice}`);
  if (hasErrno(caught, "ENOENT", "ENOTDIR")) {
    const isNew = action === "write" || action === "create";
    return fail(Code.NotFound, isNew ? "Create its folder first." : "Check the path.");
  }
  if (hasErrno(caught, "EEXIST")) {
    return fail(Code.FailedPrecondition, "Remove what is there, or name another path.");
  }
  if (hasErrno(caught, "ENOTEMPTY")) {
    return fail(Code.FailedPrecondition, "Remove the folder recursively.");
  }
  if (hasErrno(caught, "EXDEV")) {
    return fail(Code.FailedPrecondition, 'Run "mv" in the instance, which copies if it must.');
  }
  if (hasErrno(caught, "EACCES", "EPERM", "EROFS")) {
    return fail(Code.PermissionDenied, "Name another path.");
  }
  if (hasErrno(caught, "ENOSPC", "EDQUOT", "EFBIG")) {
    return fail(Code.ResourceExhausted, "Free some space in the instance.");
  }
  return fail(Code.FailedPrecondition, "Check the path.");
}

/** Where a symlink leads, even if nothing is there yet. */
export function throughSymlinks(path: string): string {
  let target = path;
  for (let hops = 0; hops <= MAX_SYMLINKS; hops++) {
    if (!lstatSync(target, { throwIfNoEntry: false })?.isSymbolicLink()) return target;
    const link = readlinkSync(target);
    target = link.startsWith("/") ? link : `${dirname(target)}/${link}`;
  }
  throw new Error("too many symbolic links");
}
