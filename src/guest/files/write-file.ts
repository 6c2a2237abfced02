import { randomUUID } from "node:crypto";
import {
  closeSync,
  fchmodSync,
  fchownSync,
  openSync,
  rmSync,
  statSync,
  writeFileSync,
} from "node:fs";
import { dirname } from "node:path";
import { Code } from "@connectrpc/connect";
import { invalid } from "../../core/errors.js";
import type { Bootstrap, WriteFileRequest } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { statusError } from "../errors.js";
import { lookUpUser } from "../kernel/users.js";
import { setAttributes } from "./attributes.js";
import { renameOver } from "./held-files.js";
import { absolutePath, fileError, requirePlainFile, throughSymlinks } from "./paths.js";

const DEFAULT_MODE = 0o644;
/** A draft's name tells a watch whether its target is new. */
export const DRAFT_NAME = /^\.barista-upload-(new|over)-[\da-f-]{36}$/;

/**
 * Fills a file beside the target, and renames it at the commit. That file has a name for as long as
 * it is open, because older releases of gVisor cannot save a process that holds a deleted one.
 */
export async function writeFile(
  instance: Bootstrap,
  requests: AsyncIterable<WriteFileRequest>,
): Promise<{ bytesWritten: bigint }> {
  const frames = requests[Symbol.asyncIterator]();
  const first: WriteFileRequest | undefined = (await frames.next()).value;
  if (first?.frame.case !== "open") throw invalid("The first frame of an upload must be `open`.");
  const path = absolutePath(instance, first.frame.value.path);
  if (path.endsWith("/")) throw invalid(`"${path}" names a folder. Add the name of the file.`);

  try {
    const old = statSync(path, { throwIfNoEntry: false });
    if (old) requirePlainFile(old, path);
    const { user, attributes } = first.frame.value;
    const { uid, gid } = (!user && old) || lookUpUser(user || instance.user);
    const mode = (first.frame.value.mode || (old?.mode ?? DEFAULT_MODE)) & 0o7777;
    const target = throughSymlinks(path);
    const draft = `${dirname(target)}/.barista-upload-${old ? "over" : "new"}-${randomUUID()}`;
    const fd = openSync(draft, "wx", mode & 0o700);
    try {
      const bytesWritten = await fill(fd, { path, uid, gid, mode, attributes }, frames);
      renameOver(instance, draft, target);
      return { bytesWritten };
    } catch (error) {
      rmSync(draft, { force: true });
      throw error;
    }
  } catch (error) {
    throw fileError("write", path, error);
  }
}

interface Target {
  path: string;
  uid: number;
  gid: number;
  mode: number;
  attributes: Record<string, string>;
}

/** Writes the chunks up to the commit, and closes the file whatever happens. */
async function fill(
  fd: number,
  { path, uid, gid, mode, attributes }: Target,
  frames: AsyncIterator<WriteFileRequest>,
): Promise<bigint> {
  try {
    setAttributes(fd, path, attributes);
    fchownSync(fd, uid, gid);
    fchmodSync(fd, mode & 0o777);
    let bytesWritten = 0n;
    for (let next = await frames.next(); !next.done; next = await frames.next()) {
      const { frame } = next.value;
      if (frame.case === "open") throw invalid("An upload takes only one `open` frame.");
      if (frame.case === "chunk") {
        writeFileSync(fd, frame.value);
        bytesWritten += BigInt(frame.value.length);
      }
      if (frame.case === "commit") {
        // A write may clear the setuid and setgid bits, so they come last.
        fchmodSync(fd, mode);
        return bytesWritten;
      }
    }
    throw statusError(Code.Aborted, "The upload is incomplete, and the file is unchanged.");
  } finally {
    closeSync(fd);
  }
}
