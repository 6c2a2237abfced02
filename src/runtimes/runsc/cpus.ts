import { randomInt } from "node:crypto";
import { hasErrno } from "../../core/errors.js";
import type { Cgroup } from "../../host/cgroup.js";
import { namesIn, readIfPresent } from "../../host/files.js";
import { libc } from "../../host/libc.js";
import { pollUntil } from "../../host/processes.js";

// gVisor gives its guest as many CPUs as it may run on when it starts, and no flag says otherwise.
// So a sandbox is started on a few of the host's CPUs, and then allowed to use all of them.

const UNPIN_TIMEOUT_MS = 5000;

/** A list for `taskset` of that many CPUs, or nothing if the node has no more than that. */
export async function someCpus(count: number): Promise<string | undefined> {
  const all = await cpusOf("/proc/self");
  if (all.length <= count) return undefined;
  // Launches that run together should not crowd onto the same ones.
  const start = randomInt(all.length - count + 1);
  return all.slice(start, start + count).join(",");
}

/**
 * Lets every thread in the group use all of the node's CPUs. The group's quota still binds them.
 * It never fails: the guest runs already, and has as many CPUs as it asked for either way.
 */
export async function unpin(cgroup: Cgroup): Promise<void> {
  const all = await cpusOf("/proc/self");
  const mask = new Uint32Array((Math.max(...all) >> 5) + 1);
  for (const cpu of all) mask[cpu >> 5] = (mask[cpu >> 5] ?? 0) | (1 << cpu);

  async function wasUnpinned(pid: number, thread: string): Promise<boolean> {
    const allowed = await cpusOf(`/proc/${pid}/task/${thread}`);
    if (allowed.length === 0 || allowed.length >= all.length) return true;
    try {
      libc().setAffinity(Number(thread), mask.byteLength, mask);
    } catch (error) {
      if (!hasErrno(error, "ESRCH")) throw error;
    }
    return false;
  }
  // A thread that begins meanwhile may be missed, and the next round finds it.
  await pollUntil("the sandbox to have all CPUs", UNPIN_TIMEOUT_MS, async () => {
    const looks = (await cgroup.pids()).map(async (pid) =>
      Promise.all((await namesIn(`/proc/${pid}/task`)).map((thread) => wasUnpinned(pid, thread))),
    );
    return (await Promise.all(looks)).flat().every(Boolean);
  }).catch(() => {});
}

/** A task that has ended has none. */
async function cpusOf(task: string): Promise<number[]> {
  const list = /^Cpus_allowed_list:\s*(\S+)/m.exec((await readIfPresent(`${task}/status`)) ?? "");
  return (list?.[1]?.split(",") ?? []).flatMap((range) => {
    const [first = 0, last = first] = range.split("-").map(Number);
    return Array.from({ length: last - first + 1 }, (_, index) => first + index);
  });
}
