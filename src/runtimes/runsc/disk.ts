import { statfs } from "node:fs/promises";
import { join } from "node:path";
import { isFull } from "../../core/full-disk.js";
import { unlessMissing } from "../../host/files.js";
import { run } from "../../host/programs.js";
import type { RunDir } from "../local/run-dir.js";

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

export async function isDiskFull(dir: RunDir): Promise<boolean> {
  const holder = await dir.pid("holder");
  const left = holder ? await unlessMissing(statfs(mountedDisk(dir, holder))) : undefined;
  return left !== undefined && isFull(left);
}

/** The disk is mounted only where the holder is. */
function mountedDisk(dir: RunDir, holder: number): string {
  return join(`/proc/${holder}/root`, dir.file("disk"));
}
