// What each kernel tells of the instance's use of its limits.

import { GUEST_BOOT_DIR, MEMORY_STAT_FILE } from "../../core/guest-layout.js";
import { Kernel } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { readOrEmpty } from "../errors.js";
import { isGvisor } from "./kind.js";
import { libc } from "./libc.js";

/** The group in which a microVM's init starts the agent, and so all else. */
export const INSTANCE_CGROUP = "/sys/fs/cgroup/instance";
const SYSINFO_BYTES = 112;
const SYSINFO_PROCS_OFFSET = 80;

/** The memory that only the end of a process, or the deletion of a file, can free. */
export function memoryInUse(kernel: Kernel): number {
  // gVisor keeps its guest's memory in one shared file. Its /proc/meminfo can be a second out of date.
  if (isGvisor(kernel))
    return counter(readOrEmpty(`${GUEST_BOOT_DIR}/${MEMORY_STAT_FILE}`), "shmem");
  const [text, unit] =
    kernel === Kernel.SHARED
      ? [containerFile("memory", "stat"), 1]
      : [readOrEmpty("/proc/meminfo"), 1024];
  const lines = text.matchAll(/^(?:(?:in)?active[_(]anon\)?|unevictable):? +(\d+)/gim);
  return [...lines].reduce((sum, [, amount]) => sum + Number(amount) * unit, 0);
}

/** Processes and threads together. */
export function tasksInUse(kernel: Kernel): number {
  if (kernel === Kernel.SHARED) return Number(containerFile("pids", "current"));
  if (kernel === Kernel.OWN) return Number(readOrEmpty(`${INSTANCE_CGROUP}/pids.current`));
  const info = Buffer.alloc(SYSINFO_BYTES);
  libc.sysinfo(info);
  return info.readUInt16LE(SYSINFO_PROCS_OFFSET);
}

/** How many processes Linux itself has killed for lack of memory. gVisor kills none. */
export function kernelKills(kernel: Kernel): number {
  if (kernel === Kernel.OWN) return counter(readOrEmpty("/proc/vmstat"), "oom_kill");
  if (kernel !== Kernel.SHARED) return 0;
  return counter(
    containerFile("memory", "events") || containerFile("memory", "oom_control"),
    "oom_kill",
  );
}

export function refusedForks(): number {
  return counter(readOrEmpty(`${INSTANCE_CGROUP}/pids.events`), "max");
}

/** A file of the container's own cgroup, on v2 or v1. */
function containerFile(controller: string, name: string): string {
  const file = `${controller}.${name}`;
  return (
    readOrEmpty(`/sys/fs/cgroup/${file}`) || readOrEmpty(`/sys/fs/cgroup/${controller}/${file}`)
  );
}

function counter(text: string, name: string): number {
  return Number(new RegExp(`^${name} (\\d+)$`, "m").exec(text)?.[1] ?? 0);
}
