// The host may mount a file system that only its own kernel has written: a volume, or a disk under gVisor.
import { createHash } from "node:crypto";
import { once } from "node:events";
import { closeSync, openSync } from "node:fs";
import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import { required } from "../core/required.js";
import { NOTHING, PIPE } from "../host/child.js";
import { remove } from "../host/files.js";
import { RUN_ROOT } from "../host/machine.js";
import {
  letGo,
  MOUNT_ATTR_NOATIME,
  type Mount,
  MS,
  mountIn,
  openFileSystem,
  seenBy,
} from "../host/mounts.js";
import { SEARCH_PATH, start } from "../host/programs.js";
import { adopt } from "./chain-changes.js";
import { ServedDisk } from "./served-disk.js";

/** It holds a mount namespace until its input ends, which the node's death does too. */
const HOLDER = ["--mount", "--propagation=slave", "sh", "-c", "echo $$; exec cat"];

export interface MountOptions {
  claimedPath: string;
  /** Prepares the run folder, and gives the mounts. The default is the file system alone, at `disk`. */
  mountsIn?(runDir: string, diskFd: number): Promise<Mount[]>;
}

/** Gets the run folder as it looks with the mounts. */
type Work<T> = (mounted: string) => Promise<T>;

/** Gives a descriptor of the file system on the disk's loop device. */
export function openDisk(deviceFd: number): Promise<number> {
  // With discard, what the guest deletes is given back to the host.
  const options = ["discard", "noinit_itable"];
  return openFileSystem("ext4", deviceFd, options, MS.noDev | MS.noSuid | MOUNT_ATTR_NOATIME);
}

/** For reading the sealed disk in a folder. Mounting writes to a disk, so this one has a top of its own. */
export async function withDiskRead<T>(
  folder: string,
  options: MountOptions,
  work: Work<T>,
): Promise<T> {
  const scratch = join(folder, "mounted");
  await letGoOf(scratch);
  await remove(scratch);
  await mkdir(scratch);
  await adopt(scratch, folder);
  return withDisk(scratch, options, work).finally(() => remove(scratch));
}

/** Mounts the disk in a folder for some work. A write for which the host has no room fails. */
export async function withDisk<T>(
  folder: string,
  options: MountOptions,
  work: Work<T>,
): Promise<T> {
  const runDir = runDirOf(folder);
  const disk = new ServedDisk(folder, runDir);
  await letGoOf(folder);
  const { pipes, ended } = start("unshare", HOLDER, {
    descriptors: [PIPE, PIPE, NOTHING],
    env: { PATH: SEARCH_PATH },
    isSessionLeader: false,
  });
  try {
    const output = required(pipes[1], "the holder's output");
    const holder = Number(await Promise.race([once(output, "data"), ended.then(() => 0)]));
    if (!holder) throw new Error("No mount namespace could be made for the disk.");
    await mkdir(join(runDir, "disk"), { recursive: true, mode: 0o700 });
    await disk.onShortage("fail");
    await mountFor(holder, runDir, await disk.openDevice(options.claimedPath), options);
    return await work(seenBy(holder, runDir));
  } finally {
    for (const pipe of pipes) pipe.destroy();
    await letGoOf(folder);
  }
}

async function mountFor(
  holder: number,
  runDir: string,
  deviceFd: number,
  { mountsIn }: MountOptions,
) {
  const fd = await openDisk(deviceFd).finally(() => closeSync(deviceFd));
  const held = [fd];
  try {
    const namespaceFd = openSync(`/proc/${holder}/ns/mnt`, "r");
    held.push(namespaceFd);
    await mountIn(
      namespaceFd,
      (await mountsIn?.(runDir, fd)) ?? [{ fd, target: join(runDir, "disk") }],
    );
  } finally {
    held.forEach(letGo);
  }
}

/** A step that runs again finds what its first try has left. */
function runDirOf(folder: string): string {
  return join(
    RUN_ROOT,
    `mounted-${createHash("sha256").update(folder).digest("hex").slice(0, 24)}`,
  );
}

async function letGoOf(folder: string): Promise<void> {
  await new ServedDisk(folder, runDirOf(folder)).untilClosed();
  await remove(runDirOf(folder));
}
