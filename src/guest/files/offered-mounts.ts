// Restored memory cannot be given a new mount from outside. So the runtime offers all of an instance's
// below one folder, and the agent binds each to its path.
import { mkdirSync } from "node:fs";
import { Code } from "@connectrpc/connect";
import { messageOf } from "../../core/errors.js";
import { OFFERED_MOUNTS } from "../../core/guest-layout.js";
import { statusError } from "../errors.js";
import { bind, mount, unmount } from "../kernel/mounts.js";
import { throughSymlinks } from "./paths.js";

let boundCount = 0;

/** Binds those that are not bound yet. */
export function bindOfferedMounts(paths: string[]): void {
  if (paths.length <= boundCount) return;
  if (boundCount > 0) unmount(OFFERED_MOUNTS);
  for (const path of paths.slice(boundCount)) {
    try {
      mkdirSync(throughSymlinks(path), { recursive: true });
      bind(`${OFFERED_MOUNTS}/${boundCount++}`, path);
    } catch (error) {
      const message = `nothing can be mounted at ${path} (${messageOf(error)}). Choose another path.`;
      throw statusError(Code.FailedPrecondition, message);
    }
  }
  // Otherwise `find /` and `rm -r /dev` would come upon the files there.
  mount("tmpfs", OFFERED_MOUNTS, "mode=0");
}
