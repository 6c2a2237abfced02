import { mkdir, statfs, symlink } from "node:fs/promises";
import { join } from "node:path";
import { isFull } from "../../core/full-disk.js";
import { withDiskRead } from "../../disks/mounted-disk.js";
import { VOLUME_SERVERS } from "../../disks/served-disk.js";
import { namesIn, unlessMissing } from "../../host/files.js";
import { type Mount, MS, seenBy } from "../../host/mounts.js";
import { run } from "../../host/programs.js";
import type { DiskFiles } from "../../images/apply-changes.js";
import { RunDir } from "../local/run-dir.js";

/** The mounts that put the instance's disk, from `openDisk`, over its image. */
export function rootMounts(dir: RunDir, instanceId: string, diskFd: number): Mount[] {
  const disk = dir.file("disk");
  const layers = `lowerdir=${dir.file("image")},upperdir=${disk}/upper,workdir=${disk}/work`;
  return [
    { fd: diskFd, target: disk },
    {
      // The source is only a label, which tells whose mounts these are.
      source: instanceId,
      target: dir.file("rootfs"),
      type: "overlay",
      flags: MS.noDev | MS.noSuid,
      // Without redirect_dir, renaming one of the image's folders fails with EXDEV.
      options: `${layers},redirect_dir=on,index=off`,
    },
  ];
}

/**
 * Makes all that the guest has written durable. On a full host this waits, and no signal ends it. In a
 * thread of the node's, it would hold up other pauses, and keep the node from ending.
 */
export async function syncDisk(dir: RunDir, holder: number): Promise<void> {
  const volumes = (await namesIn(dir.file(VOLUME_SERVERS))).map((it) => volumeFolder(dir, it));
  const mounted = [dir.file("disk"), ...volumes].map((path) => seenBy(holder, path));
  await run("sync", ["--file-system", ...mounted], { timeoutMs: 10 * 60_000 });
}

export async function isDiskFull(dir: RunDir): Promise<boolean> {
  const left = await describeDisk(dir);
  return left !== undefined && isFull(left);
}

/** What the guest's files take, beyond what the disk's own files have so far. */
export async function unwrittenBytes(dir: RunDir, allocatedBytes: number): Promise<number> {
  const disk = await describeDisk(dir);
  return disk ? Math.max(0, (disk.blocks - disk.bfree) * disk.bsize - allocatedBytes) : 0;
}

async function describeDisk(dir: RunDir) {
  const holder = await dir.pid("holder");
  return holder ? unlessMissing(statfs(seenBy(holder, dir.file("disk")))) : undefined;
}

/** Where the file system of the sandbox's mount with this number is. */
export function volumeFolder(dir: RunDir, index: number | string): string {
  return dir.file(`volume-${index}`);
}

/** As `RuntimeSnapshots.readDisk`. */
export function readDisk<T>(
  folder: string,
  rootfs: string,
  claimedPath: string,
  work: (files: DiskFiles) => Promise<T>,
) {
  async function mountsIn(path: string, diskFd: number) {
    const dir = new RunDir(path);
    await Promise.all([mkdir(dir.file("rootfs")), symlink(rootfs, dir.file("image"))]);
    return rootMounts(dir, "barista-reader", diskFd);
  }
  return withDiskRead(folder, { claimedPath, mountsIn }, (mounted) =>
    work({ merged: join(mounted, "rootfs"), upper: join(mounted, "disk/upper") }),
  );
}
