// The pipe that takes the workload's output. Under Docker the workload is process 1, so programs
// write to /proc/1/fd/1 to reach its log. Here it is not, so that path is redirected to the pipe.

import {
  closeSync,
  fchmodSync,
  mkdirSync,
  openSync,
  readdirSync,
  renameSync,
  symlinkSync,
} from "node:fs";
import { PRIVATE_MOUNTS } from "../../core/guest-layout.js";
import { Kernel } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { attempt } from "../errors.js";
import { libc } from "../kernel/libc.js";
import { mount } from "../kernel/mounts.js";
import { namedPipe, type OpenStdio, ownedBy, plainPipe } from "./stdio.js";

const INIT = "/proc/1";
/** A search of all files leaves out /proc, and anywhere else it would hang in the kernel's log. */
const REAL_PROC = `${INIT}/.proc`;
const LOG_PIPE = `${PRIVATE_MOUNTS}/log`;

/** Stdout and stderr share one pipe, which keeps them in order. */
export const openLog: OpenStdio = (user, kernel, track) => {
  if (kernel) mkdirSync(PRIVATE_MOUNTS, { recursive: true });
  const { read, write } = ownedBy(user, kernel ? namedPipe(LOG_PIPE, track) : plainPipe(track));
  if (kernel) {
    // Any user may write to it, since a workload may start as root and go on as another.
    fchmodSync(read, 0o622);
    attempt("redirect the output of process 1 to the log", () => {
      // In a container, which can mount nothing, the agent is process 1 itself.
      if (kernel === Kernel.SHARED) redirectOwnOutput(LOG_PIPE);
      else linkInitOutput();
    });
  }
  return { child: ["/dev/null", write, write], outputs: [["stdout", read]], held: write };
};

/**
 * Links /proc/1/fd/1 and 2 to LOG_PIPE, for every user. Linux refuses a mount on that folder, so all
 * of /proc/1 is replaced by links to the real one.
 */
function linkInitOutput(): void {
  const names = readdirSync(INIT).filter((name) => name !== "fd");
  mount("tmpfs", INIT, "mode=555");
  mount("proc", REAL_PROC);
  for (const name of names) symlinkSync(`${REAL_PROC}/1/${name}`, `${INIT}/${name}`);
  mkdirSync(`${INIT}/fd`);
  symlinkSync("/dev/null", `${INIT}/fd/0`);
  for (const fd of [1, 2]) symlinkSync(LOG_PIPE, `${INIT}/fd/${fd}`);
}

/** A pipe that nobody reads would make its writers wait for ever. */
export function closeLog(kernel: Kernel): void {
  if (!kernel) return;
  attempt("close the log", () => {
    if (kernel === Kernel.SHARED) redirectOwnOutput("/dev/null");
    symlinkSync("/dev/null", `${LOG_PIPE}.next`);
    renameSync(`${LOG_PIPE}.next`, LOG_PIPE);
  });
}

/** Node.js makes its own output non-blocking, so it must not share the workload's descriptor. */
function redirectOwnOutput(path: string): void {
  const fd = openSync(path, "w");
  for (const own of [1, 2]) libc.dup2(fd, own);
  closeSync(fd);
}
