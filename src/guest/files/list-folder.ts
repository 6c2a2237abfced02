import { lstatSync, readlinkSync } from "node:fs";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import type { ListDirectoryRequest } from "../../gen/barista/guest/v1alpha1/folders_pb.js";
import type { Bootstrap } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { namesIn } from "../kernel/users.js";
import { attributesOf } from "./attributes.js";
import { absolutePath, fileError, requireFolder } from "./paths.js";
import { below, bytesOf, unlessGone, walk } from "./walk.js";

/** With the longest paths and targets, a message is still under the node's 1 MiB. */
export const ENTRIES_PER_MESSAGE = 100;
const ENTRIES_WITH_ATTRIBUTES = 25;

export async function* listFolder(
  instance: Bootstrap,
  { path: given, depth, itself, withAttributes }: ListDirectoryRequest,
  closed: AbortSignal,
) {
  const root = absolutePath(instance, given);
  try {
    const [users, groups] = [namesIn("/etc/passwd"), namesIn("/etc/group")];
    const describe = (location: string | Buffer, path: string) => {
      const stat = lstatSync(location);
      return {
        path: bytesOf(path),
        mode: stat.mode,
        sizeBytes: BigInt(stat.size),
        uid: stat.uid,
        gid: stat.gid,
        owner: users.get(stat.uid),
        group: groups.get(stat.gid),
        modifiedAt: timestampFromMs(Math.floor(stat.mtimeMs)),
        symlinkTarget: stat.isSymbolicLink() ? readlinkSync(location, "buffer") : undefined,
        attributes: withAttributes ? attributesOf(location) : {},
      };
    };
    if (itself) {
      yield { entries: [describe(root, "")] };
      return;
    }

    requireFolder(root);
    const entries = [];
    const perMessage = withAttributes ? ENTRIES_WITH_ATTRIBUTES : ENTRIES_PER_MESSAGE;
    for await (const { path, leaving } of walk(root, "", depth, closed)) {
      const entry = !leaving && unlessGone(() => describe(below(root, path), path));
      if (entry) entries.push(entry);
      if (entries.length === perMessage) yield { entries: entries.splice(0) };
    }
    if (entries.length > 0) yield { entries };
  } catch (error) {
    throw fileError("list", root, error);
  }
}
