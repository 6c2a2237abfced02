import { chmod, mkdir, statfs } from "node:fs/promises";
import { dirname, join } from "node:path";
import { remove, renameDurably, syncPath, unlessMissing } from "../../host/files.js";
import { run } from "../../host/programs.js";
import type { RunDir } from "./run-dir.js";

export const DISK_FILE = "disk.img";
const FULL_BELOW_BYTES = 1 << 20;

/** Makes a sparse ext4 image that holds the two folders of an overlay. */
export async function createDisk(path: string, sizeMib: bigint, signal: AbortSignal) {
  const folder = dirname(path);
  const skeleton = join(folder, "skeleton");
  const draft = `${path}.draft`;
  await remove(draft);
  await mkdir(join(skeleton, "upper"), { recursive: true });
  await mkdir(join(skeleton, "work"), { recursive: true });
  // This is the mode of the guest's root folder.
  await chmod(join(skeleton, "upper"), 0o755);

  // A sparse file reads as zeros, so the journal need not be cleared.
  const options = ["-q", "-m", "0", "-b", "4096", "-E", "lazy_journal_init=1", "-d", skeleton];
  await run("mkfs.ext4", [...options, draft, `${sizeMib}m`], { signal });
  await Promise.all([syncPath(draft), syncPath(dirname(folder)), remove(skeleton)]);
  await renameDurably(draft, path);
}

/** The fstab lines that put the instance's disk over its image. */
export function rootMounts(dir: RunDir): string[] {
  const disk = dir.file("disk");
  const layers = `lowerdir=${dir.file("image")},upperdir=${disk}/upper,workdir=${disk}/work`;
  return [
    // With discard, what the guest deletes is given back to the host.
    `${dir.file("disk.img")} ${disk} ext4 loop,noatime,nodev,nosuid,discard,noinit_itable 0 0`,
    // Without redirect_dir, renaming one of the image's folders fails with EXDEV.
    `overlay ${dir.file("rootfs")} overlay ${layers},redirect_dir=on,index=off,nodev,nosuid 0 0`,
  ];
}

/** Makes all that the guest has written durable. */
export async function syncDisk(dir: RunDir, holder: number): Promise<void> {
  await run("sync", ["--file-system", mountedDisk(dir, holder)], { timeoutMs: 10 * 60_000 });
}

/** Whether the disk of a sandbox has run out of space or of inodes. */
export async function isDiskFull(dir: RunDir): Promise<boolean> {
  const holder = await dir.pid("holder");
  const left = holder ? await unlessMissing(statfs(mountedDisk(dir, holder))) : undefined;
  return left !== undefined && (left.bavail * left.bsize < FULL_BELOW_BYTES || left.ffree === 0);
}

/** The disk is mounted only where the holder is. */
function mountedDisk(dir: RunDir, holder: number): string {
  return join(`/proc/${holder}/root`, dir.file("disk"));
}
