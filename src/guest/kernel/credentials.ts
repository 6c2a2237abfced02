import { orNothing } from "../errors.js";
import { libc } from "./libc.js";
import type { User } from "./users.js";

// The C library would change every thread's ids. The bare system calls change only this thread's.
const CALLS =
  process.arch === "x64"
    ? { setgroups: 116, setresuid: 117, setresgid: 119 }
    : { setgroups: 159, setresuid: 147, setresgid: 149 };
const PR_CAP_AMBIENT = 47;
const PR_CAP_AMBIENT_CLEAR_ALL = 4;

/**
 * Does synchronous work with a user's ids and groups, keeping root only as the saved user id.
 * `execve` overwrites the saved id, so a program started here has no way back to root.
 */
export function asUser<T>(user: User, work: () => T): T {
  libc.syscallWithList(CALLS.setgroups, user.groups.length, Uint32Array.from(user.groups));
  try {
    // Only ambient capabilities survive `execve` as a plain user. gVisor has none, and refuses the call.
    if (user.uid !== 0)
      orNothing(() => libc.prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0));
    libc.syscall(CALLS.setresgid, user.gid, user.gid, user.gid);
    libc.syscall(CALLS.setresuid, user.uid, user.uid, 0);
    return work();
  } finally {
    libc.syscall(CALLS.setresuid, 0, 0, 0);
    libc.syscall(CALLS.setresgid, 0, 0, 0);
    libc.syscallWithList(CALLS.setgroups, 1, Uint32Array.of(0));
  }
}
