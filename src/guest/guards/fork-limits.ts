// Keeps processes from forking under gVisor, which holds root to its limit of processes too.

import { statSync } from "node:fs";
import { hasErrno } from "../../core/errors.js";
import { attempt, orNothing, succeeds } from "../errors.js";
import { asUser } from "../kernel/credentials.js";
import { libc } from "../kernel/libc.js";
import { processIds } from "../kernel/process-list.js";
import type { User } from "../kernel/users.js";

const RLIMIT_NPROC = 6;
/** How often it looks again for processes that were forked while it worked. */
const MAX_ROUNDS = 16;

/** For good, since the hard limit cannot be raised again. */
export function forbidForks(pid: number): void {
  setLimits(pid, BigUint64Array.of(0n, 0n));
}

/**
 * Refuses forks to these processes of a bomb and to all younger ones of their user, until the function
 * that it returns is called. That takes one system call for each. To find out first what each one is
 * would take four, and on a slow host a bomb replaces its processes faster than that.
 */
export function suspendForks(pids: number[]): () => void {
  const owner = pids.reduce<User | undefined>((found, pid) => found ?? ownerOf(pid), undefined);
  if (!owner) return () => {};
  const none = new BigUint64Array(2);
  libc.prlimit(0, RLIMIT_NPROC, null, none);
  none[0] = 0n;

  const seen = new Set<number>();
  const oldest = Math.min(...pids);
  const earlier = new Map<number, BigUint64Array>();
  for (let round = 0; round < MAX_ROUNDS; round++) {
    // The youngest have the most forks ahead of them.
    const fresh = (orNothing(processIds) ?? [])
      .filter((pid) => pid >= oldest && !seen.has(pid))
      .sort((a, b) => b - a);
    if (fresh.length === 0) break;
    asUser(owner, () => {
      for (const pid of fresh) {
        seen.add(pid);
        const limits = new BigUint64Array(2);
        if (succeeds(() => libc.prlimit(pid, RLIMIT_NPROC, none, limits))) earlier.set(pid, limits);
      }
    });
  }
  return () => {
    for (const [pid, limits] of earlier) setLimits(pid, limits);
  };
}

function setLimits(pid: number, limits: BigUint64Array): void {
  const set = () => libc.prlimit(pid, RLIMIT_NPROC, limits, null);
  try {
    set();
  } catch (error) {
    const owner = hasErrno(error, "EPERM") && ownerOf(pid);
    if (owner) attempt("set a limit of processes", () => asUser(owner, set));
  }
}

/** Only a process's own user may set its limits. */
function ownerOf(pid: number): User | undefined {
  const found = orNothing(() => statSync(`/proc/${pid}`));
  return found && { uid: found.uid, gid: found.gid, groups: [], home: "/" };
}
