import { randomInt } from "node:crypto";
import { readdirSync } from "node:fs";
import { hasErrno } from "../../core/errors.js";
import type { Cgroup } from "../../host/cgroup.js";
import { libc } from "../../host/libc.js";

// gVisor gives its guest as many CPUs as it may run on when it starts, and no flag says otherwise.
// So a sandbox is started on a few of the host's CPUs, and then allowed to use all of them.

const MOST_ROUNDS = 100;
/** A bit for each of the most CPUs that Linux supports. */
const MASK_BYTES = 8192 / 8;

/** A list for `taskset` of that many CPUs, or nothing if the node has no more than that. */
export function someCpus(count: number): string | undefined {
  const all = [...maskOf(0)].flatMap((byte, index) =>
    [0, 1, 2, 3, 4, 5, 6, 7].filter((bit) => byte & (1 << bit)).map((bit) => 8 * index + bit),
  );
  if (all.length <= count) return undefined;
  // Launches that run together should not crowd onto the same ones.
  const start = randomInt(all.length - count + 1);
  return all.slice(start, start + count).join(",");
}

/**
 * Lets every thread in the group use all of the node's CPUs. The group's quota still binds them.
 * It never fails: the guest runs already, and has as many CPUs as it asked for either way.
 */
export async function unpin(cgroup: Pick<Cgroup, "pids">): Promise<void> {
  await confine(cgroup, maskOf(0)).catch(() => {});
}

/** Keeps all of a process's threads on one CPU during the work. */
export async function onOneCpu(pid: number, work: () => Promise<void>): Promise<void> {
  const cpu = someCpus(1);
  if (cpu === undefined) return work();
  const mask = Buffer.alloc(MASK_BYTES);
  mask[Number(cpu) >> 3] = 1 << (Number(cpu) & 7);
  const process = { pids: async () => [pid] };
  await confine(process, mask)
    .then(work)
    .finally(() => unpin(process));
}

async function confine(group: Pick<Cgroup, "pids">, mask: Buffer): Promise<void> {
  const confineThread = (thread: number) => {
    if (maskOf(thread).equals(mask)) return false;
    libc().setAffinity(thread, MASK_BYTES, mask);
    return true;
  };
  // A thread that begins meanwhile may be missed, and the next round finds it.
  for (let round = 0; round < MOST_ROUNDS; round++) {
    const threads = (await group.pids()).flatMap((pid) => unlessEnded(threadsOf, pid) ?? []);
    if (!threads.map((thread) => unlessEnded(confineThread, thread)).includes(true)) return;
  }
}

function threadsOf(pid: number): number[] {
  return readdirSync(`/proc/${pid}/task`).map(Number);
}

/** The CPUs that a thread may run on. 0 stands for the caller. */
function maskOf(thread: number): Buffer {
  const mask = Buffer.alloc(MASK_BYTES);
  libc().getAffinity(thread, MASK_BYTES, mask);
  return mask;
}

function unlessEnded<T>(work: (task: number) => T, task: number): T | undefined {
  try {
    return work(task);
  } catch (error) {
    if (hasErrno(error, "ENOENT", "ESRCH")) return undefined;
    throw error;
  }
}
