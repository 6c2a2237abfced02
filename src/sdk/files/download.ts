// A file or a folder, out of an instance. Neither the guest nor the node is trusted with this host.

import { createWriteStream, lstatSync, readlinkSync, type Stats } from "node:fs";
import { basename } from "node:path";
import { pipeline } from "node:stream/promises";
import type { Connection } from "../../client/connection.js";
import { hasErrno, notFound } from "../../core/errors.js";
import { type PathEntry, PathType } from "../../gen/barista/node/v1alpha1/folders_pb.js";
import type { GuestFile } from "./content.js";
import { readStream } from "./content.js";
import {
  type Copied,
  inParallel,
  inside,
  locally,
  refusal,
  refuseGarbled,
  targetOf,
} from "./copy.js";
import { listEntries } from "./folders.js";
import { LocalWriter } from "./local-writer.js";

/** Symlinks that the system makes for a process's own descriptors. */
const OWN_STREAM = /^\/(dev\/std(out|err)|(dev|proc\/self)\/fd\/\d+)$/;

export async function download(
  connection: Connection,
  source: GuestFile,
  to: string,
  signal: AbortSignal | undefined,
): Promise<Copied> {
  const { instanceId, path: from } = source;
  const { exists, isDir, mode } = await connection.rpc.statPath(
    { ...source, allowStopped: true },
    { signal },
  );
  if (!exists) throw notFound(`The instance has no "${from}". Check the path.`);
  const old = await locally("write", to, () => destinationAt(to));
  const path = targetOf(
    { path: from, isDir },
    { path: to, exists: !!old, isDir: !!old?.isDirectory() },
  );
  const copied: Copied = { path, bytes: 0, skipped: [] };
  const writer = new LocalWriter(signal);
  const garbled: string[] = [];

  async function* content(path: string, signal?: AbortSignal) {
    for await (const chunk of readStream(connection, { instanceId, path }, { signal })) {
      copied.bytes += chunk.length;
      yield chunk;
    }
  }

  /** Makes each folder, and yields only what belongs directly in one of those. */
  async function* contents(signal: AbortSignal): AsyncGenerator<[PathEntry, string]> {
    const folders = new Map([[inside(from, ""), path]]);
    for await (const entry of listEntries(connection, source, { depth: Infinity, signal })) {
      if (entry.garbled) {
        garbled.push(entry.path);
        continue;
      }
      const target = placeFor(entry.path, folders);
      if (entry.type === PathType.DIRECTORY) {
        await locally("write", target, () => writer.folder(target, entry.mode));
        folders.set(`${entry.path}/`, target);
      } else if (entry.type === PathType.FILE || entry.type === PathType.SYMLINK) {
        yield [entry, target];
      } else {
        copied.skipped.push(entry.path);
      }
    }
  }

  if (isDir) {
    await locally("write", path, () => writer.folder(path, mode));
    await inParallel(signal, contents, ([entry, target], signal) =>
      locally("write", target, () =>
        entry.type === PathType.SYMLINK
          ? writer.symlink(target, entry.symlinkTarget)
          : writer.file(target, entry.mode, content(entry.path, signal)),
      ),
    );
    await locally("write", path, () => writer.finish());
    refuseGarbled(garbled);
  } else if (old && !old.isFile() && !old.isDirectory()) {
    // A device or a pipe that the user has named must be written to, and never replaced.
    await locally("write", path, () => pipeline(content(from, signal), createWriteStream(path)));
  } else {
    await locally("write", path, () => writer.file(path, mode, content(from, signal)));
  }
  return copied;
}

/** What is at the destination. A symlink there may be one that an earlier copy left. */
function destinationAt(path: string): Stats | undefined {
  // The system would follow the symlink in `LINK/` and `LINK/.`.
  const named = path.replace(/(?<=.)(\/\.?)+$/s, "");
  try {
    if (!lstatSync(named).isSymbolicLink() || OWN_STREAM.test(path)) return lstatSync(path);
  } catch (caught) {
    if (hasErrno(caught, "ENOENT", "ENOTDIR")) return undefined;
    throw caught;
  }
  throw refusal(
    `"${named}" is a symlink to "${readlinkSync(named)}", and a copy does not write through one. Remove it, or name its target.`,
  );
}

/** `folders` gives the local folder for each one of the guest's, whose path ends with a slash. */
function placeFor(path: string, folders: Map<string, string>): string {
  const name = path.slice(path.lastIndexOf("/") + 1);
  const folder = folders.get(path.slice(0, path.length - name.length));
  // On Windows, a backslash or a drive would make a name into a path.
  const isName = !/^\.{0,2}$/.test(name) && !name.includes("\0") && basename(name) === name;
  if (folder !== undefined && isName) return inside(folder, name);
  throw refusal(
    `The instance listed "${path}", which is not in the folder that is being copied. Do not trust the instance or its node.`,
  );
}
