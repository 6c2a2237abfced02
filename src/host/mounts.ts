// Mounts in another process's mount namespace, with no program started for them.
import { close } from "node:fs";
import { join } from "node:path";
import { Worker } from "node:worker_threads";
import { libc } from "./libc.js";

/** These have the same numbers on every architecture. */
export const SYSCALL = {
  openTree: 428,
  moveMount: 429,
  fsopen: 430,
  fsconfig: 431,
  fsmount: 432,
  mountSetattr: 442,
};
export const FSCONFIG = { setFlag: 0, setString: 1, create: 6 };
export const CLOEXEC = 1;
/** Flags of mount(2). The first three also serve as attributes for `openFileSystem`. */
export const MS = {
  readOnly: 1,
  noSuid: 2,
  noDev: 4,
  noExec: 8,
  remount: 32,
  bind: 4096,
  private: 1 << 18,
};
export const MOUNT_ATTR_NOATIME = 0x10;
const AT_EMPTY_PATH = 0x1000;
/** With OPEN_TREE_CLONE and OPEN_TREE_CLOEXEC. */
const CLONE_ITSELF = 1 | 0x8_0000 | AT_EMPTY_PATH;
const STATVFS_FLAGS_AT = 9;

/** The arguments of mount(2), or a descriptor from `openFileSystem` and the place for it. */
export type Mount =
  | { source: string; target: string; type?: string; flags: number; options?: string }
  | { fd: number; target: string };

export interface MountJob {
  namespaceFd: number;
  mounts: Mount[];
}

/** The thread answers each job in turn, with why it failed or with nothing. */
const awaited: ((failure: string) => void)[] = [];
let thread: Worker | undefined;

/** Starts the thread that mounts, which takes longer than all of a sandbox's mounts. */
export function prepareToMount(): Worker {
  if (thread) return thread;
  const started = new Worker(new URL("./mount-thread.js", import.meta.url), { execArgv: [] });
  let why = "it was ended";
  started.on("message", (failure: string) => {
    awaited.shift()?.(failure);
    if (awaited.length === 0) started.unref();
  });
  started.on("error", (error) => (why = error.message));
  started.on("exit", () => {
    thread = undefined;
    for (const report of awaited.splice(0)) report(`The thread that mounts has failed: ${why}`);
  });
  started.unref();
  thread = started;
  return started;
}

/** Makes the mounts in order, in the mount namespace that has this descriptor. */
export async function mountIn(namespaceFd: number, mounts: Mount[]): Promise<void> {
  const mounter = prepareToMount();
  mounter.ref();
  mounter.postMessage({ namespaceFd, mounts } satisfies MountJob);
  const failure = await new Promise<string>((resolve) => awaited.push(resolve));
  if (failure) throw new Error(failure);
}

/**
 * Reads a device's file system, which may take long, and gives a descriptor of it. It is mounted nowhere
 * yet, so closing that descriptor undoes this.
 */
export async function openFileSystem(
  type: string,
  deviceFd: number,
  options: string[],
  attributes: number,
): Promise<number> {
  const { fsopen, fsconfig, fsconfigInThread, fsmount } = libc();
  const context = fsopen(SYSCALL.fsopen, type, CLOEXEC);
  try {
    const device = `/proc/self/fd/${deviceFd}`;
    fsconfig(SYSCALL.fsconfig, context, FSCONFIG.setString, "source", device, 0);
    for (const flag of options)
      fsconfig(SYSCALL.fsconfig, context, FSCONFIG.setFlag, flag, null, 0);
    await fsconfigInThread(SYSCALL.fsconfig, context, FSCONFIG.create, null, null, 0);
    return fsmount(SYSCALL.fsmount, context, CLOEXEC, attributes);
  } finally {
    letGo(context);
  }
}

/** Gives a descriptor of a bind mount of an open folder, which like the above is mounted nowhere yet. */
export function cloneFolder(folderFd: number): number {
  return libc().openTree(SYSCALL.openTree, folderFd, "", CLONE_ITSELF);
}

/** Makes a mount from `cloneFolder` writable, if its file system is. Before Linux 5.12 it throws. */
export function allowWrites(mountFd: number): void {
  const change = BigUint64Array.of(0n, BigInt(MS.readOnly), 0n, 0n);
  libc().mountSetattr(SYSCALL.mountSetattr, mountFd, "", AT_EMPTY_PATH, change, change.byteLength);
}

/** Whether an open folder is on a mount that is `readOnly` or `noExec`, as those flags. */
export function restrictionsOf(folderFd: number): number {
  const status = new BigUint64Array(16);
  libc().fstatvfs(folderFd, status);
  return Number(status[STATVFS_FLAGS_AT]) & (MS.readOnly | MS.noExec);
}

/** A path as it looks in the mount namespace of the process that holds that. */
export function seenBy(holder: number, path: string): string {
  return join(`/proc/${holder}/root`, path);
}

/** Closes a descriptor on another thread. If it is the last that holds a file system, that waits for the disk. */
export function letGo(fd: number): void {
  close(fd, () => {});
}
