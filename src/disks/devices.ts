// Kernel objects that last only as long as they are open, so that no crash can leave one behind.
import { closeSync, fstat, open, openSync } from "node:fs";
import { promisify } from "node:util";
import { hasErrno } from "../core/errors.js";
import { libc } from "../host/libc.js";
import { CLOEXEC, FSCONFIG, SYSCALL } from "../host/mounts.js";

const LOOP_CTL_GET_FREE = 0x4c82;
const LOOP_CONFIGURE = 0x4c0a;
const LOOP_CONFIG = { bytes: 304, flagsAt: 60, nameAt: 64, nameBytes: 63 };
/** LO_FLAGS_AUTOCLEAR, and LO_FLAGS_DIRECT_IO, without which older kernels pass on one page at a time. */
const LOOP_FLAGS = 4 | 16;
const LOOP_TRIES = 100;

/**
 * Makes a FUSE file system whose root is one file, and opens that. It is mounted nowhere. The
 * connection's descriptor is closed, so that the file fails, and does not hang, if its server ends.
 */
export async function openFuseFile(fuseFd: number): Promise<number> {
  const mount = mountDetached(fuseFd);
  try {
    // The kernel takes the file to be empty until it has asked, and an older one's loop driver does not ask.
    await promisify(fstat)(mount);
    return await promisify(open)(`/proc/self/fd/${mount}`, "r+");
  } finally {
    closeSync(mount);
  }
}

function mountDetached(fuseFd: number): number {
  const { fsopen, fsconfig, fsmount } = libc();
  const held = [fuseFd];
  try {
    const context = fsopen(SYSCALL.fsopen, "fuse", CLOEXEC);
    held.push(context);
    const configure = (command: number, key: string | null, value: string | null) =>
      fsconfig(SYSCALL.fsconfig, context, command, key, value, 0);
    const options = { fd: String(fuseFd), rootmode: "100000", user_id: "0", group_id: "0" };
    for (const [key, value] of Object.entries(options)) configure(FSCONFIG.setString, key, value);
    // QEMU runs as another user. Only a process that was given the descriptor can reach the file.
    configure(FSCONFIG.setFlag, "allow_other", null);
    configure(FSCONFIG.create, null, null);
    return fsmount(SYSCALL.fsmount, context, CLOEXEC, 0);
  } finally {
    for (const fd of held) closeSync(fd);
  }
}

/** Puts a loop device over an open file, and opens that. `losetup --list` shows no path, so it has a name. */
export async function openLoopDevice(fileFd: number, name: string): Promise<number> {
  const config = Buffer.alloc(LOOP_CONFIG.bytes);
  config.writeUInt32LE(fileFd, 0);
  config.writeUInt32LE(LOOP_FLAGS, LOOP_CONFIG.flagsAt);
  config.write(name, LOOP_CONFIG.nameAt, LOOP_CONFIG.nameBytes);
  for (let tries = 1; ; tries++) {
    const fd = openSync(`/dev/loop${freeLoopNumber()}`, "r+");
    try {
      await libc().ioctlInThread(fd, LOOP_CONFIGURE, config);
      return fd;
    } catch (error) {
      closeSync(fd);
      // Another sandbox, or another program, was given the same free device and was quicker.
      if (!hasErrno(error, "EBUSY") || tries === LOOP_TRIES) throw error;
    }
  }
}

function freeLoopNumber(): number {
  const control = openSync("/dev/loop-control", "r+");
  try {
    return libc().ioctl(control, LOOP_CTL_GET_FREE, Buffer.alloc(0));
  } finally {
    closeSync(control);
  }
}
