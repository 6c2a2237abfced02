// gVisor's restore opens each file that a process holds anew, by its path, and fails if one is gone.
// Its saved state is the only place that has those paths as it knows them.
import { constants, readFileSync } from "node:fs";
import { z } from "zod";
import { BaristaError } from "../../../core/errors.js";
import { OFFERED_MOUNTS } from "../../../core/guest-layout.js";
import { ErrorReason } from "../../../gen/barista/node/v1alpha1/node_pb.js";
import { parseJson } from "../../../images/parse-json.js";
import { StateFile, type Struct } from "../state-file.js";

/** Beside the saved memory of a sandbox that has mounts. It is a list of `HeldFile`. */
export const HELD_FILES = "held-files-1.json";

export interface HeldFile {
  /** The number of the mount, and then the names that lead to the file, with a letter for each byte. */
  names: string[];
  mode: number;
}

const PLAIN_NAME = /^(?!\.\.?$)[^/\0\u0100-\uffff]+$/;

/** The node makes files by these names, and the list may have come in a capsule. */
export function parseHeldFiles(text: string, mountCount: number): HeldFile[] {
  const isInMount = ([index = ""]: string[]) => /^\d+$/.test(index) && Number(index) < mountCount;
  const names = z.array(z.string().regex(PLAIN_NAME)).min(2).refine(isInMount);
  const held = parseJson(z.array(z.object({ names, mode: z.int() })), text);
  if (held) return held;
  throw new BaristaError(
    ErrorReason.SNAPSHOT_INVALIDATED,
    "The memory's list of held files is not valid.",
  );
}

/** What the state in the file holds below the offered mounts. A folder comes before what it has. */
export function heldFiles(path: string, form: "chunked" | "plain"): HeldFile[] {
  const file = new StateFile(readFileSync(path), form);
  /** A release may embed the dentry or the inode in a struct of its backend's. */
  const inner = (outer: Struct, name: string) =>
    outer.has(name) && !file.isPointer(outer.field(name)) ? file.struct(outer.field(name)) : outer;

  const offered = file
    .structs("pkg/sentry/fsimpl/gofer.filesystem")
    .find((it) => file.encoded(it.field("iopts")).includes(OFFERED_MOUNTS));
  if (!offered) throw new Error("It does not have the instance's mounts.");
  const held: HeldFile[] = [];
  const queue = [{ id: file.number(offered.field("root")), parent: [] as string[] }];
  const seen = new Set([0]);
  for (const { id, parent } of queue) {
    if (seen.has(id)) continue;
    seen.add(id);
    const object = file.object(id);
    const dentry = inner(object, "dentry");
    const backend = dentry.has("inode") ? file.object(file.number(dentry.field("inode"))) : object;
    // The others, such as sockets, are only in gVisor's memory.
    if (!/directfs|lisafs/.test(backend.type)) continue;
    const inode = dentry.has("inode") ? inner(backend, "inode") : dentry;
    const mode = file.number(file.struct(inode.field("mode")).field("value"));
    const name = file.bytes(dentry.field("name")).toString("latin1");
    if (name && !PLAIN_NAME.test(name)) throw new Error("It has a file with an impossible name.");
    const names = name ? [...parent, name] : parent;
    if (names.length > 1) held.push({ names, mode });
    if ((mode & constants.S_IFMT) !== constants.S_IFDIR) continue;
    for (const child of file.mapValues(dentry.field("children")))
      queue.push({ id: child, parent: names });
  }
  return held;
}
