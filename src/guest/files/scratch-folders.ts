// /tmp, /run and /dev/shm. A pause keeps what they hold, and each cold boot finds them as the image
// has them.

import {
  chmodSync,
  chownSync,
  existsSync,
  lstatSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  writeFileSync,
} from "node:fs";
import {
  GUEST_STATE_DIR,
  LARGE_TMPFS,
  PRIVATE_MOUNTS,
  SCRATCH_FOLDERS,
} from "../../core/guest-layout.js";
import { type Bootstrap, Kernel } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { attempt } from "../errors.js";
import { isLinux } from "../kernel/kind.js";
import { bind, mount, unmount } from "../kernel/mounts.js";
import { throughSymlinks } from "./paths.js";
import { bytesOf } from "./walk.js";

/** The paths that the image has in these folders, noted at the first boot. Each ends in a NUL. */
const IMAGE_PATHS_FILE = `${GUEST_STATE_DIR}/image-paths-1`;
const IMAGE_FOLDERS = ["/tmp", "/run"] as const;

/** Those whose files count as memory. The others can grow as large as the disk. */
export function memoryFolders(kernel: Kernel): string[] {
  if (kernel === Kernel.SHARED) return ["/dev/shm"];
  return kernel === Kernel.OLD_GVISOR ? ["/dev/shm", "/run", "/tmp"] : ["/dev/shm", "/run"];
}

export function prepareScratchFolders({ kernel, memoryMib, isRescue, isBare }: Bootstrap): void {
  const size = `size=${memoryMib << 20n}`;
  for (const path of IMAGE_FOLDERS) {
    attempt(`create ${path}`, () => {
      const isNew = mkdirSync(throughSymlinks(path), { recursive: true });
      // An empty /tmp may be no more than a mount point, which nobody has given its mode.
      const isEmpty = path === "/tmp" && readdirSync(path).length === 0;
      if (isNew || isEmpty) chmodSync(path, SCRATCH_FOLDERS[path]);
    });
  }
  if (isBare) return;
  if (isLinux(kernel) && !isRescue) attempt("empty /tmp and /run", removeLeftovers);
  for (const path of IMAGE_FOLDERS.filter((it) => memoryFolders(kernel).includes(it))) {
    attempt(`mount ${path}`, () => {
      mount("tmpfs", PRIVATE_MOUNTS + path, size);
      mountOver(path, PRIVATE_MOUNTS + path);
    });
  }
  // Programs often hold deleted files and pipes in /tmp, which gVisor can save well only from a tmpfs.
  if (kernel === Kernel.GVISOR) attempt("mount /tmp", () => mountOver("/tmp", LARGE_TMPFS));
  // Every other substrate mounts this one itself.
  if (kernel === Kernel.OWN) {
    const options = `mode=${SCRATCH_FOLDERS["/dev/shm"]},${size}`;
    attempt("mount /dev/shm", () => mount("tmpfs", "/dev/shm", options));
  }
}

function removeLeftovers(): void {
  // A link may lead to files that are meant to stay.
  const folders = IMAGE_FOLDERS.filter((path) => lstatSync(path).isDirectory());
  const noted = existsSync(IMAGE_PATHS_FILE) ? readFileSync(IMAGE_PATHS_FILE, "latin1") : "";
  if (noted) {
    const imagePaths = new Set(noted.split("\0"));
    for (const path of folders.flatMap((it) => pathsIn(it, (inner) => imagePaths.has(inner)))) {
      if (!imagePaths.has(path)) rmSync(bytesOf(path), { recursive: true });
    }
  } else {
    const paths = folders.flatMap((folder) => [folder, ...pathsIn(folder, () => true)]);
    mkdirSync(GUEST_STATE_DIR, { recursive: true, mode: 0o700 });
    writeFileSync(IMAGE_PATHS_FILE, paths.map((path) => `${path}\0`).join(""), "latin1");
  }
}

function pathsIn(folder: string, mayEnter: (path: string) => boolean): string[] {
  const entries = readdirSync(bytesOf(folder), { encoding: "latin1", withFileTypes: true });
  return entries.flatMap((entry) => {
    const path = `${folder}/${entry.name}`;
    return entry.isDirectory() && mayEnter(path) ? [path, ...pathsIn(path, mayEnter)] : path;
  });
}

/** Moves a tmpfs over a folder. The image's files stay visible, and take no room in it until they change. */
function mountOver(path: string, tmpfs: string): void {
  const { mode, uid, gid } = statSync(path);
  if (readdirSync(path).length === 0) {
    bind(tmpfs, path);
  } else {
    for (const name of ["upper", "work"]) mkdirSync(`${tmpfs}/${name}`);
    mount("overlay", path, `lowerdir=${path},upperdir=${tmpfs}/upper,workdir=${tmpfs}/work`);
  }
  unmount(tmpfs);
  chownSync(path, uid, gid);
  chmodSync(path, mode);
}
