// Under gVisor only the host's kernel has written an instance's file system, so the host may mount it.

import { once } from "node:events";
import { closeSync, openSync } from "node:fs";
import { mkdir, symlink } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { required } from "../../core/required.js";
import { adopt } from "../../disks/chain-changes.js";
import { ServedDisk } from "../../disks/served-disk.js";
import { NOTHING, PIPE } from "../../host/child.js";
import { remove } from "../../host/files.js";
import { letGo, mountIn } from "../../host/mounts.js";
import { SEARCH_PATH, start } from "../../host/programs.js";
import type { DiskFiles } from "../../images/apply-changes.js";
import { RUN_ROOT } from "../local/paths.js";
import { RunDir } from "../local/run-dir.js";
import { openDisk, rootMounts, seenBy } from "./disk.js";

/** It holds a mount namespace until its input ends, which the node's death does too. */
const HOLDER = ["--mount", "--propagation=slave", "sh", "-c", "echo $$; exec cat"];

/** As `RuntimeSnapshots.readDisk`. Mounting writes to a disk, so it mounts one with a top of its own. */
export async function readDisk<T>(
  folder: string,
  rootfs: string,
  claimedPath: string,
  work: (files: DiskFiles) => Promise<T>,
): Promise<T> {
  const scratch = join(folder, "mounted");
  const dir = new RunDir(join(RUN_ROOT, `reader-${basename(dirname(folder))}`));
  const disk = new ServedDisk(scratch, dir.path);
  const cleanUp = async () => {
    await disk.onShortage("fail");
    await disk.untilClosed();
    await Promise.all([remove(scratch), remove(dir.path)]);
  };
  await cleanUp();
  const { pipes, ended } = start("unshare", HOLDER, {
    descriptors: [PIPE, PIPE, NOTHING],
    env: { PATH: SEARCH_PATH },
    isSessionLeader: false,
  });
  try {
    const output = required(pipes[1], "the holder's output");
    const holder = Number(await Promise.race([once(output, "data"), ended.then(() => 0)]));
    if (!holder) throw new Error("No mount namespace could be made for reading the disk.");
    await mkdir(scratch);
    await adopt(scratch, folder);
    await mkdir(dir.path, { recursive: true, mode: 0o700 });
    for (const name of ["disk", "rootfs"]) await mkdir(dir.file(name));
    await symlink(rootfs, dir.file("image"));
    await disk.unlessStuck(mountFor(holder, dir, await disk.openDevice(claimedPath)));
    return await work({
      merged: seenBy(holder, dir.file("rootfs")),
      upper: seenBy(holder, dir.file("disk/upper")),
    });
  } finally {
    for (const pipe of pipes) pipe.destroy();
    await cleanUp();
  }
}

async function mountFor(holder: number, dir: RunDir, deviceFd: number): Promise<void> {
  const diskFd = await openDisk(deviceFd).finally(() => closeSync(deviceFd));
  const held = [diskFd];
  try {
    const namespaceFd = openSync(`/proc/${holder}/ns/mnt`, "r");
    held.push(namespaceFd);
    await mountIn(namespaceFd, rootMounts(dir, "barista-reader", diskFd));
  } finally {
    held.forEach(letGo);
  }
}
