// A thread can enter a mount namespace only if it shares its root folder with no other, so mounts have
// a thread of their own. It leaves the namespace after each job, so as not to keep that alive.
import { openSync } from "node:fs";
import { parentPort } from "node:worker_threads";
import { messageOf } from "../core/errors.js";
import { libc } from "./libc.js";
import { type Mount, type MountJob, SYSCALL } from "./mounts.js";

const CLONE_FS = 0x200;
const CLONE_NEWNS = 0x2_0000;
const AT_FDCWD = -100;
const MOVE_MOUNT_F_EMPTY_PATH = 4;

const { unshare, setns, mount, moveMount } = libc();
const home = openSync("/proc/thread-self/ns/mnt", "r");
unshare(CLONE_FS);

parentPort?.on("message", ({ namespaceFd, mounts }: MountJob) => {
  let failure = "";
  try {
    setns(namespaceFd, CLONE_NEWNS);
    mounts.forEach(make);
  } catch (error) {
    failure = messageOf(error);
  }
  setns(home, CLONE_NEWNS);
  parentPort?.postMessage(failure);
});

function make(it: Mount): void {
  try {
    if ("fd" in it)
      moveMount(SYSCALL.moveMount, it.fd, "", AT_FDCWD, it.target, MOVE_MOUNT_F_EMPTY_PATH);
    else mount(it.source, it.target, it.type ?? null, it.flags, it.options ?? null);
  } catch (error) {
    throw new Error(`Could not mount ${it.target} (${messageOf(error)}).`);
  }
}
