// Checks a guest's replies before a client sees them.
import { isUtf8 } from "node:buffer";
import { constants } from "node:fs";
import type { Message } from "@bufbuild/protobuf";
import type { Timestamp } from "@bufbuild/protobuf/wkt";
import { quoteGuest } from "../channel/guest-errors.js";
import type * as guest from "../gen/barista/guest/v1alpha1/folders_pb.js";
import { PathType } from "../gen/barista/node/v1alpha1/folders_pb.js";
import { PathChangeKind } from "../gen/barista/types/v1alpha1/types_pb.js";

const MAX_PATH_BYTES = 4095;
/** The years 1 to 9999, outside which a Timestamp is invalid. */
const TIMESTAMP_SECONDS = { min: -62_135_596_800n, max: 253_402_300_799n };
const TYPES = new Map([
  [constants.S_IFREG, PathType.FILE],
  [constants.S_IFDIR, PathType.DIRECTORY],
  [constants.S_IFLNK, PathType.SYMLINK],
]);

/** An entry at most `depth` levels below the folder. At depth 0 it is that path itself. */
export function checkedEntry(folder: string, depth: number, entry: guest.PathEntry) {
  const { mode, sizeBytes, uid, gid } = entry;
  const type = TYPES.get(mode & constants.S_IFMT) ?? PathType.OTHER;
  return {
    path: depth === 0 ? folder : pathBelow(folder, depth, entry.path),
    type,
    sizeBytes,
    mode: mode & 0o7777,
    uid,
    gid,
    owner: quoteGuest(entry.owner) || String(uid),
    group: quoteGuest(entry.group) || String(gid),
    modifiedAt: validTime(entry.modifiedAt),
    symlinkTarget: type === PathType.SYMLINK ? pathText(entry.symlinkTarget) : "",
    attributes: entry.attributes,
    garbled: !isUtf8(entry.path) || !isUtf8(entry.symlinkTarget),
  };
}

export function checkedChange(folder: string, depth: number, change: guest.PathChange) {
  const { kind, isDir } = change;
  if (!kind || !(kind in PathChangeKind)) throw new Error("it reported an unknown kind of change");
  const path = kind === PathChangeKind.OVERFLOW ? folder : pathBelow(folder, depth, change.path);
  return { kind, path, isDir };
}

/** A message's fields, for its namesake in the other contract, which is another type. */
export function fieldsOf<T extends Message>({ $typeName, $unknown, ...fields }: T) {
  return fields;
}

export function validTime(time: Timestamp | undefined) {
  if (!time) return undefined;
  const { seconds, nanos } = time;
  const { min, max } = TIMESTAMP_SECONDS;
  const isValid = seconds >= min && seconds <= max && nanos >= 0 && nanos < 1e9;
  return isValid ? { seconds, nanos } : undefined;
}

function pathBelow(folder: string, depth: number, relative: Uint8Array): string {
  const names = pathText(relative).split("/");
  if (names.length > depth || names.some((name) => /^\.{0,2}$/.test(name))) {
    throw new Error("it named a path outside of what was asked for");
  }
  return [folder.replace(/\/+$/, ""), ...names].join("/");
}

function pathText(bytes: Uint8Array): string {
  if (bytes.length === 0 || bytes.length > MAX_PATH_BYTES || bytes.includes(0)) {
    throw new Error("it named a path that cannot exist");
  }
  return Buffer.from(bytes).toString();
}
