import * as fs from "node:fs";
import { type Attributes, attributesOf, type Field, type Fields } from "./packets.js";

const { O_RDONLY, O_WRONLY, O_RDWR, O_APPEND, O_CREAT, O_TRUNC, O_EXCL } = fs.constants;
const MAX_READ_BYTES = 128 << 10;
const NAMES_AT_ONCE = 100;

const REPLY = { status: 101, handle: 102, data: 103, name: 104, attributes: 105 };
export const STATUS = { ok: 0, end: 1, missing: 2, denied: 3, failure: 4, unsupported: 8 };
export const EXTENSIONS = ["posix-rename@openssh.com", "fsync@openssh.com", "hardlink@openssh.com"];

export type Reply = [type: number, fields: Field[]];

export const status = (code: number, message = ""): Reply => [REPLY.status, [code, message, ""]];
const nameReply = (name: Buffer): Reply => [REPLY.name, [1, name, name, 0]];
const attributesReply = (found: fs.Stats): Reply => [REPLY.attributes, attributesOf(found)];

/** A handle is a file's descriptor as text, or the key of a folder here, with the names that are left of it. */
const folders = new Map<string, { path: Buffer; names: Buffer[] }>();
let foldersOpened = 0;

const pathIn = (fields: Fields) => {
  const path = fields.bytes();
  return path.length > 0 ? path : Buffer.from(".");
};
const fileIn = (fields: Fields) => Number(fields.bytes().toString());

/** By the request's type. One that returns nothing has succeeded. */
export const REQUESTS: Record<number, (fields: Fields) => Reply | unknown> = {
  3: function open(fields) {
    const [path, asked, { mode = 0o666 }] = [pathIn(fields), fields.uint32(), fields.attributes()];
    const access = [O_RDONLY, O_RDONLY, O_WRONLY, O_RDWR][asked & 3] ?? O_RDONLY;
    const flags = [O_APPEND, O_CREAT, O_TRUNC, O_EXCL].reduce(
      (all, flag, n) => (asked & (4 << n) ? all | flag : all),
      access,
    );
    return [REPLY.handle, [String(fs.openSync(path, flags, mode))]];
  },
  4: function close(fields) {
    const handle = fields.bytes().toString();
    if (!folders.delete(handle)) fs.closeSync(Number(handle));
  },
  5: function read(fields) {
    const [fd, offset, wanted] = [fileIn(fields), fields.uint64(), fields.uint32()];
    const data = Buffer.allocUnsafe(Math.min(wanted, MAX_READ_BYTES));
    const count = fs.readSync(fd, data, 0, data.length, offset);
    return count > 0 ? [REPLY.data, [data.subarray(0, count)]] : status(STATUS.end);
  },
  6: function write(fields) {
    const [fd, offset, data] = [fileIn(fields), fields.uint64(), fields.bytes()];
    for (let at = 0; at < data.length; )
      at += fs.writeSync(fd, data, at, data.length - at, offset + at);
  },
  7: (fields) => attributesReply(fs.lstatSync(pathIn(fields))),
  8: (fields) => attributesReply(fs.fstatSync(fileIn(fields))),
  9: (fields) => setAttributes(pathIn(fields), fields.attributes()),
  10: (fields) => setAttributes(fileIn(fields), fields.attributes()),
  11: function openFolder(fields) {
    const [path, handle] = [pathIn(fields), `folder ${++foldersOpened}`];
    folders.set(handle, { path, names: fs.readdirSync(path, "buffer") });
    return [REPLY.handle, [handle]];
  },
  12: function readFolder(fields) {
    const folder = folders.get(fields.bytes().toString());
    const entries: Field[][] = [];
    while (folder && folder.names.length > 0 && entries.length === 0) {
      for (const name of folder.names.splice(-NAMES_AT_ONCE)) {
        const path = Buffer.concat([folder.path, Buffer.from("/"), name]);
        const found = fs.lstatSync(path, { throwIfNoEntry: false });
        if (found) entries.push([name, `${listingOf(found)} ${name}`, ...attributesOf(found)]);
      }
    }
    return entries.length > 0
      ? [REPLY.name, [entries.length, ...entries.flat()]]
      : status(STATUS.end);
  },
  13: (fields) => fs.unlinkSync(pathIn(fields)),
  14: (fields) => fs.mkdirSync(pathIn(fields), fields.attributes().mode),
  15: (fields) => fs.rmdirSync(pathIn(fields)),
  16: (fields) => nameReply(realPath(pathIn(fields))),
  17: (fields) => attributesReply(fs.statSync(pathIn(fields))),
  18: function rename(fields) {
    const [from, to] = [pathIn(fields), pathIn(fields)];
    if (fs.lstatSync(to, { throwIfNoEntry: false }))
      return status(STATUS.failure, "The target exists.");
    return fs.renameSync(from, to);
  },
  19: (fields) => nameReply(fs.readlinkSync(pathIn(fields), "buffer")),
  // OpenSSH sends the target first, unlike the draft, and every client has followed it.
  20: (fields) => fs.symlinkSync(fields.bytes(), pathIn(fields)),
  200: function extended(fields) {
    const name = fields.bytes().toString();
    if (name.startsWith("posix-rename@")) return fs.renameSync(pathIn(fields), pathIn(fields));
    if (name.startsWith("hardlink@")) return fs.linkSync(pathIn(fields), pathIn(fields));
    return name.startsWith("fsync@") ? fs.fsyncSync(fileIn(fields)) : status(STATUS.unsupported);
  },
};

function setAttributes(file: Buffer | number, { size, owner, mode, times }: Attributes): void {
  const isOpen = typeof file === "number";
  if (size !== undefined) isOpen ? fs.ftruncateSync(file, size) : fs.truncateSync(file, size);
  if (owner) isOpen ? fs.fchownSync(file, ...owner) : fs.chownSync(file, ...owner);
  if (mode !== undefined) isOpen ? fs.fchmodSync(file, mode) : fs.chmodSync(file, mode);
  if (times) isOpen ? fs.futimesSync(file, ...times) : fs.utimesSync(file, ...times);
}

/** Clients also ask for the path of what they are about to make. */
function realPath(path: Buffer): Buffer {
  if (fs.existsSync(path)) return fs.realpathSync.native(path, "buffer");
  const [, folder = "", name = ""] = /^(.*\/)?([^/]*)\/*$/s.exec(path.toString("latin1")) ?? [];
  const real = fs.realpathSync.native(Buffer.from(folder || ".", "latin1"), "latin1");
  return Buffer.from(`${real === "/" ? "" : real}/${name}`, "latin1");
}

/** As `ls -l` begins a line. Clients show it as it is. */
function listingOf(found: fs.Stats): string {
  const { mode, nlink, uid, gid, size, mtime } = found;
  const type = found.isDirectory() ? "d" : found.isSymbolicLink() ? "l" : "-";
  const bits = Array.from("rwxrwxrwx", (it, at) => (mode & (0o400 >> at) ? it : "-")).join("");
  const [, day, month, year] = mtime.toUTCString().split(" ");
  return `${type}${bits} ${nlink} ${uid} ${gid} ${String(size).padStart(10)} ${month} ${day} ${year}`;
}
