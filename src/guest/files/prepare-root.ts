import {
  appendFileSync,
  existsSync,
  lstatSync,
  mkdirSync,
  readFileSync,
  unlinkSync,
  writeFileSync,
} from "node:fs";
import { dirname, resolve } from "node:path";
import { messageOf } from "../../core/errors.js";
import type { Bootstrap } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { attempt } from "../errors.js";
import { isGvisor } from "../kernel/kind.js";
import { bindOfferedMounts } from "./offered-mounts.js";
import { prepareScratchFolders } from "./scratch-folders.js";
import { trustAuthority } from "./trust.js";

const GIT_CONFIG_FILE = "/etc/gitconfig";
const IGNORE_INODE_NUMBERS = `
# This sandbox gives files new inode numbers when it is resumed. That is no change to them.
[core]
\tcheckStat = minimal
`;

/**
 * Writes the instance's files and makes its working directory, owned by root as in Docker. It returns
 * why the instance must not be used, if there is a reason.
 */
export function prepareRoot(instance: Bootstrap): string | undefined {
  const { files, workdir, kernel } = instance;
  if (kernel) prepareScratchFolders(instance);
  if (instance.isRescue) return undefined;
  try {
    bindOfferedMounts(instance.mountPaths);
  } catch (error) {
    // What is meant for a volume must not go to the instance's own disk.
    instance.startCmd = [];
    return messageOf(error);
  }
  for (const [path, content] of Object.entries(files)) {
    attempt(`create ${path}`, () => {
      mkdirSync(dirname(path), { recursive: true });
      // Images often link /etc/resolv.conf to a file of a service that does not run here.
      if (lstatSync(path, { throwIfNoEntry: false })?.isFile() === false) unlinkSync(path);
      writeFileSync(path, content);
    });
  }
  trustAuthority(instance, instance.authority);
  if (isGvisor(kernel) && !instance.isBare) attempt(`write ${GIT_CONFIG_FILE}`, configureGit);
  attempt(`create ${workdir}`, () => mkdirSync(resolve("/", workdir), { recursive: true }));
  return undefined;
}

/**
 * gVisor numbers files in the order of their first use, and at a save forgets all that are not open.
 * Keeping a tree's files open would make each pause and each wake slower by the size of the tree.
 */
function configureGit(): void {
  const config = existsSync(GIT_CONFIG_FILE) ? readFileSync(GIT_CONFIG_FILE, "utf8") : "";
  if (!/^\s*checkStat\s*=/im.test(config)) appendFileSync(GIT_CONFIG_FILE, IGNORE_INODE_NUMBERS);
}
