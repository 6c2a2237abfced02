// Brings what an instance has changed into a copy of its image.
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { SYSTEM_BUNDLES } from "../core/certificate-files.js";
import {
  AUTHORITY_FILE,
  GUEST_BOOT_DIR,
  GUEST_BUNDLE_DIR,
  GUEST_STATE_DIR,
  RED_HAT_AUTHORITY_FILE,
} from "../core/guest-layout.js";
import { libc } from "../host/libc.js";
import { type FetchContext, withProgress } from "./fetch-image.js";
import { TAR_FLAGS } from "./layout.js";
import { Tree, treePath } from "./tree.js";

/** An instance's files: all of them, and the upper folder of the overlay, which has the changed ones. */
export interface DiskFiles {
  merged: string;
  upper: string;
}

/** What the sandbox has put there. The image keeps whatever it had at these paths. */
const SANDBOXS_OWN = new Set([
  ...[GUEST_BUNDLE_DIR, GUEST_BOOT_DIR, GUEST_STATE_DIR, "/run/barista"],
  ...["/dev", "/proc", "/sys", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf"],
]);
/** A folder with one of these has nothing to do with the image's folder of that name. */
const REPLACED_MARKS = ["trusted.overlay.opaque", "trusted.overlay.redirect"];

/** `variables` are the image's, some of which may name a list of authorities. */
export async function applyChanges(
  files: DiskFiles,
  image: Tree,
  variables: Record<string, string>,
  context: FetchContext,
): Promise<void> {
  const [merged, upper] = [new Tree(files.merged), new Tree(files.upper)];
  const changed: string[] = [];

  async function visit(folder: string, isWhole: boolean): Promise<void> {
    for (const name of await (isWhole ? merged : upper).names(folder)) {
      context.signal.throwIfAborted();
      const path = `${folder}/${name}`;
      if (SANDBOXS_OWN.has(path)) continue;
      const now = await merged.stat(path);
      const isSameFolder =
        !isWhole &&
        now?.isDirectory() &&
        (await image.stat(path))?.isDirectory() &&
        !isReplaced(upper, path);
      if (!isWhole && !isSameFolder) await image.remove(path);
      if (now && !now.isSocket()) changed.push(`.${path}\0`);
      if (now?.isDirectory()) await visit(path, !isSameFolder);
    }
  }
  await visit("", false);

  // tar keeps hard links, holes, times and attributes, and no path that is left has a symlink in it.
  await writeFile(join(context.workDir, "changed"), changed.join(""), "latin1");
  const list = ["--no-recursion", "--null", "--files-from", join(context.workDir, "changed")];
  await withProgress(
    "tar",
    ["-cSf", "changes.tar", ...TAR_FLAGS, "-C", files.merged, ...list],
    context,
  );
  await withProgress(
    "tar",
    ["-xpf", "changes.tar", ...TAR_FLAGS, "--warning=no-timestamp", "-C", image.root],
    context,
  );
  await removeAuthority(image, Object.values(variables));
}

function isReplaced(upper: Tree, path: string): boolean {
  const terminated = Buffer.concat([upper.at(path), Buffer.alloc(1)]);
  return REPLACED_MARKS.some((name) => libc().attributeBytes(terminated, name, null, 0) >= 0);
}

/** An image that trusted this node's authority would let the node read its traffic wherever it runs. */
async function removeAuthority(image: Tree, values: string[]): Promise<void> {
  const authority = (await image.read(AUTHORITY_FILE)).trim();
  if (!authority) return;
  for (const path of [AUTHORITY_FILE, RED_HAT_AUTHORITY_FILE]) {
    if (await image.read(path)) await image.remove(await image.resolve(path));
  }
  const named = values.filter((it) => /^\/[^:\0]{1,255}$/.test(it)).map(treePath);
  for (const path of [...SYSTEM_BUNDLES, ...named]) {
    const [text, resolved] = [await image.read(path), await image.resolve(path)];
    const found = text.includes(authority) && (await image.stat(resolved));
    if (found)
      await image.write(resolved, Buffer.from(text.replaceAll(authority, ""), "latin1"), found);
  }
}
