import {
  chmodSync,
  chownSync,
  lchownSync,
  lstatSync,
  mkdirSync,
  readdirSync,
  rmdirSync,
  statSync,
  symlinkSync,
  unlinkSync,
} from "node:fs";
import { dirname } from "node:path";
import { hasErrno } from "../../core/errors.js";
import type {
  ChangePathRequest,
  MakeDirectoryRequest,
  MakeSymlinkRequest,
  MovePathRequest,
  RemovePathRequest,
} from "../../gen/barista/guest/v1alpha1/folders_pb.js";
import type { Bootstrap } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { lookUpUser, type User } from "../kernel/users.js";
import { moveAsideIfHeld, renameOver } from "./held-files.js";
import { absolutePath, fileError, namedPath } from "./paths.js";
import { below, unlessGone, walk } from "./walk.js";

const DEFAULT_MODE = 0o755;
const REMOVALS_PER_CALL = 2000;

export function makeDirectory(instance: Bootstrap, request: MakeDirectoryRequest) {
  const { path: given, mode, parents } = request;
  const path = absolutePath(instance, given);
  try {
    const user = lookUpUser(request.user || instance.user);
    const missing = [];
    for (let up = dirname(path); parents && !unlessGone(() => lstatSync(up)); up = dirname(up)) {
      missing.unshift(up);
    }
    for (const parent of missing) makeFolder(parent, DEFAULT_MODE, user);
    return { created: makeFolder(path, (mode ?? DEFAULT_MODE) & 0o7777, user) };
  } catch (error) {
    throw fileError("create", path, error);
  }
}

function makeFolder(path: string, mode: number, { uid, gid }: User): boolean {
  try {
    mkdirSync(path, mode & 0o700);
  } catch (error) {
    if (hasErrno(error, "EEXIST") && unlessGone(() => statSync(path))?.isDirectory()) return false;
    throw error;
  }
  lchownSync(path, uid, gid);
  chmodSync(path, mode);
  return true;
}

export function makeSymlink(
  instance: Bootstrap,
  { path: given, target, replace }: MakeSymlinkRequest,
) {
  const path = namedPath(instance, given);
  // A target has the limits of any path, and is checked before something is replaced for it.
  absolutePath(instance, target);
  try {
    const { uid, gid } = lookUpUser(instance.user);
    const isReplaced = replace && unlessGone(() => lstatSync(path))?.isDirectory() === false;
    if (isReplaced && !moveAsideIfHeld(instance, path)) unlinkSync(path);
    symlinkSync(target, path);
    lchownSync(path, uid, gid);
    return {};
  } catch (error) {
    throw fileError("create", path, error);
  }
}

export function movePath(instance: Bootstrap, { source, destination }: MovePathRequest) {
  const [from, to] = [namedPath(instance, source), namedPath(instance, destination)];
  try {
    renameOver(instance, from, to);
    return {};
  } catch (error) {
    throw fileError("move", `${from}" to "${to}`, error);
  }
}

export function changePath(
  instance: Bootstrap,
  { path: given, mode, uid, gid }: ChangePathRequest,
) {
  const path = absolutePath(instance, given);
  try {
    // In this order, since a new owner takes the setuid bit away. An id of -1 stays as it is.
    if (uid !== undefined || gid !== undefined) chownSync(path, uid ?? -1, gid ?? -1);
    if (mode !== undefined) chmodSync(path, mode & 0o7777);
    return {};
  } catch (error) {
    throw fileError("change", path, error);
  }
}

export async function removePath(
  instance: Bootstrap,
  request: RemovePathRequest,
  closed: AbortSignal,
) {
  const root = namedPath(instance, request.path);
  const remove = (path: string | Buffer, isDir: boolean) =>
    unlessGone(() => (isDir ? rmdirSync(path) : unlinkSync(path)));
  try {
    const stat = unlessGone(() => lstatSync(root));
    if (!stat) return { removed: false };
    const mayGo = request.recursive || !stat.isDirectory() || readdirSync(root).length === 0;
    if (mayGo && moveAsideIfHeld(instance, root)) return { removed: true };
    if (request.recursive && stat.isDirectory()) {
      let removals = 0;
      for await (const { path, isDir, leaving } of walk(root, "", Infinity, closed)) {
        if (isDir && !leaving) continue;
        remove(below(root, path), isDir);
        if (++removals === REMOVALS_PER_CALL) return { unfinished: true };
      }
    }
    remove(root, stat.isDirectory());
    return { removed: true };
  } catch (error) {
    throw fileError("remove", root, error);
  }
}
