import { chmod, copyFile, mkdir, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { required } from "../../../src/core/required.js";
import { namesIn, readIfPresent } from "../../../src/host/files.js";
import { pollUntil } from "../../../src/host/processes.js";
import { findProgram, run } from "../../../src/host/programs.js";

/** Process 1 of a guest. Like hypeman's, it passes signals on and ends with the entrypoint. */
export const GUEST_INIT = "/opt/hypeman/init";

export const DISK_FILE = "disk.img";

/** The VMs' writable disks: ext4 images, each the upper layer of an overlay. */
export class Disks {
  readonly #skeleton: string;
  /** A layer between the image and the disk. */
  readonly #additions: string;

  constructor(dir: string) {
    this.#skeleton = join(dir, "skeleton");
    this.#additions = join(dir, "additions");
  }

  async prepare(): Promise<void> {
    const init = join(this.#additions, GUEST_INIT);
    const tmp = join(this.#additions, "tmp");
    for (const dir of [`${this.#skeleton}/upper`, `${this.#skeleton}/work`, dirname(init), tmp]) {
      await mkdir(dir, { recursive: true });
    }
    await copyFile(required(findProgram("tini-static"), "tini-static"), init);
    await chmod(tmp, 0o1777);
    // runsc puts a tmpfs over a /tmp that is empty, whereas a VM's is part of its disk.
    await writeFile(join(tmp, ".on-disk"), "");
  }

  async create(path: string, sizeBytes: number): Promise<void> {
    const options = [
      "-q",
      "-m",
      "0",
      "-b",
      "4096",
      "-O",
      "^has_journal,^resize_inode,sparse_super2",
    ];
    await run("mkfs.ext4", [...options, "-d", this.#skeleton, path, `${sizeBytes / 1024}k`]);
  }

  /** The fstab lines that make `rootfs` in an instance's folder. */
  mounts(dir: string, imageRootfs: string): string[] {
    const lower = `lowerdir=${this.#additions}:${imageRootfs}`;
    const layers = `${lower},upperdir=${dir}/disk/upper,workdir=${dir}/disk/work`;
    return [
      `${dir}/${DISK_FILE} ${dir}/disk ext4 loop,noatime,nobarrier,noinit_itable 0 0`,
      `overlay ${dir}/rootfs overlay ${layers},redirect_dir=on,index=off 0 0`,
    ];
  }
}

/** An image is whole only once its loop device has let go of it. */
export function untilDetached(path: string): Promise<void> {
  return pollUntil(`${path} to be detached`, 60_000, async () => {
    const files = (await namesIn("/sys/block")).map((name) =>
      readIfPresent(`/sys/block/${name}/loop/backing_file`),
    );
    return !(await Promise.all(files)).includes(`${path}\n`);
  });
}
