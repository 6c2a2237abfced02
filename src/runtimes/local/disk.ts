import { existsSync } from "node:fs";
import { chmod, mkdir, rename } from "node:fs/promises";
import { dirname, join } from "node:path";
import { BaristaError } from "../../core/errors.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { remove, renameDurably, syncPath, unlessMissing } from "../../host/files.js";
import { run } from "../../host/programs.js";
import { copySparse } from "../../host/space.js";
import type { Sandbox } from "../runtime.js";

export const DISK_FILE = "disk.img";

/** An instance's writable layer: one sparse ext4 image that holds the two folders of an overlay. */
export class Disk {
  constructor(readonly path: string) {}

  async ensure({ resources, bundleRef }: Sandbox, signal: AbortSignal): Promise<void> {
    if (existsSync(this.path)) return;
    // Only an instance that was never booted has no bundle, and so nothing on its disk to lose.
    if (bundleRef === "") return createDisk(this.path, resources.diskMib, signal);
    const message = `The instance's disk, ${this.path}, is missing. Put it back, or destroy the instance.`;
    throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
  }

  copyTo(folder: string, signal: AbortSignal): Promise<void> {
    return copySparse(this.path, join(folder, DISK_FILE), signal);
  }

  async takeFrom(folder: string): Promise<void> {
    const home = dirname(this.path);
    await mkdir(home, { recursive: true });
    await unlessMissing(rename(join(folder, DISK_FILE), this.path));
    await Promise.all([home, dirname(home), folder].map(syncPath));
  }

  async sync(): Promise<void> {
    await unlessMissing(syncPath(this.path));
  }
}

async function createDisk(path: string, sizeMib: bigint, signal: AbortSignal) {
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
