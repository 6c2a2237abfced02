import { posix } from "node:path";
import { create } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { required } from "../../core/required.js";
import { type PathEntry, PathType } from "../../gen/barista/node/v1alpha1/folders_pb.js";
import { type Entry, EntrySchema, FileType } from "../../gen/e2b/filesystem_pb.js";
import { refusal } from "../errors.js";
import { type Caller, MAX_LIST_MIB, retryIfCut } from "./caller.js";
import { metadataIn } from "./metadata.js";

const MAX_ENTRIES = 50_000;

const TYPES: Partial<Record<PathType, [FileType, letter: string]>> = {
  [PathType.FILE]: [FileType.FILE, "-"],
  [PathType.DIRECTORY]: [FileType.DIRECTORY, "d"],
  [PathType.SYMLINK]: [FileType.SYMLINK, "l"],
};

export async function entryAt(caller: Caller, path: string): Promise<Entry> {
  const [entry] = await retryIfCut(() => list(caller, { path, itself: true }));
  return required(entry, "the entry of a path");
}

/** They come in the order of their paths. */
export async function entriesIn(caller: Caller, path: string, depth: number): Promise<Entry[]> {
  const entries = await retryIfCut(() => list(caller, { path, depth }));
  return entries.sort((a, b) => (a.path < b.path ? -1 : 1));
}

async function list(
  { node, instanceId, options }: Caller,
  asked: { path: string; itself?: boolean; depth?: number },
): Promise<Entry[]> {
  const found: Entry[] = [];
  let textLength = 0;
  const request = { instanceId, ...asked, withAttributes: true };
  for await (const { entries } of node.listDirectory(request, options)) {
    for (const entry of entries) {
      const { path, symlinkTarget, owner, group, attributes } = entry;
      textLength += JSON.stringify([path, symlinkTarget, owner, group, attributes]).length;
      if (found.push(entryOf(entry)) <= MAX_ENTRIES && textLength <= MAX_LIST_MIB << 20) continue;
      const message = `"${asked.path}" holds more than ${MAX_ENTRIES} entries, or ${MAX_LIST_MIB} MiB of names and metadata. List less deeply, or run "find".`;
      throw refusal(Code.FailedPrecondition, message);
    }
  }
  return found;
}

function entryOf(entry: PathEntry): Entry {
  const { path, mode, owner, group } = entry;
  const [type, letter] = TYPES[entry.type] ?? [FileType.UNSPECIFIED, "?"];
  const bits = Array.from("rwxrwxrwx", (it, at) => (mode & (0o400 >> at) ? it : "-"));
  return create(EntrySchema, {
    name: posix.basename(path) || path,
    path,
    type,
    size: entry.sizeBytes,
    mode,
    permissions: letter + bits.join(""),
    owner,
    group,
    modifiedTime: entry.modifiedAt,
    isSymlink: type === FileType.SYMLINK,
    symlinkTarget: entry.symlinkTarget
      ? posix.resolve(posix.dirname(path), entry.symlinkTarget)
      : undefined,
    metadata: metadataIn(entry.attributes),
  });
}
