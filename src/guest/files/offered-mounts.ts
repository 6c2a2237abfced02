// Restored memory cannot be given a new mount from outside. So the runtime offers all of an instance's
// below one folder, and the agent binds each to its path.
import { lstatSync, mkdirSync, rmdirSync, unlinkSync } from "node:fs";
import { Code } from "@connectrpc/connect";
import { messageOf } from "../../core/errors.js";
import { OFFERED_MOUNTS, STAND_IN_SECONDS } from "../../core/guest-layout.js";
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

/** gVisor can save a held file that the guest has deleted, but not one that has gone from outside. */
export function deleteStandIns(paths: Uint8Array[]): void {
  for (const path of paths.map((it) => Buffer.from(it))) {
    try {
      const found = lstatSync(path);
      if (found.isDirectory()) rmdirSync(path);
      else if (found.isFile() && found.mtimeMs === STAND_IN_SECONDS * 1000) unlinkSync(path);
    } catch {
      // The node removes what is left, as in a read-only mount.
    }
  }
}
