import { randomInt } from "node:crypto";
import type { Cgroup } from "../../host/cgroup.js";
import { namesIn, readIfPresent } from "../../host/files.js";
import { pollUntil } from "../../host/processes.js";
import { run } from "../../host/programs.js";

// gVisor gives its guest as many CPUs as it may run on when it starts, and no flag says otherwise.
// So a sandbox is created on a few of the host's CPUs, and then let loose on all of them.

const UNPIN_TIMEOUT_MS = 60_000;

/** A list for `taskset` of that many CPUs, or nothing if the node has no more than that. */
export async function someCpus(count: number): Promise<string | undefined> {
  const all = ((await cpusOf("/proc/self")) ?? "").split(",").flatMap((range) => {
    const [first = 0, last = first] = range.split("-").map(Number);
    return Array.from({ length: last - first + 1 }, (_, index) => first + index);
  });
  if (all.length <= count) return undefined;
  // Launches that run together should not crowd onto the same ones.
  const start = randomInt(all.length - count + 1);
  return all.slice(start, start + count).join(",");
}

/** Lets every thread in the group use all of the node's CPUs. The group's quota still binds them. */
export async function unpin(cgroup: Cgroup): Promise<void> {
  const all = (await cpusOf("/proc/self")) ?? "";
  async function wasLoose(pid: number): Promise<boolean> {
    const threads = await namesIn(`/proc/${pid}/task`);
    const lists = await Promise.all(threads.map((id) => cpusOf(`/proc/${pid}/task/${id}`)));
    if (lists.every((list) => list === undefined || list === all)) return true;
    // This fails if a thread ends meanwhile, and misses one that begins. The next look shows both.
    await run("taskset", ["--all-tasks", "--cpu-list", "--pid", all, String(pid)]).catch(() => {});
    return false;
  }
  await pollUntil("taskset to give the sandbox all CPUs", UNPIN_TIMEOUT_MS, async () =>
    (await Promise.all((await cgroup.pids()).map(wasLoose))).every(Boolean),
  );
}

async function cpusOf(task: string): Promise<string | undefined> {
  return /^Cpus_allowed_list:\s*(\S+)/m.exec((await readIfPresent(`${task}/status`)) ?? "")?.[1];
}
