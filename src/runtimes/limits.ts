import type { Kernel } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import type { Resources } from "../gen/barista/node/v1alpha1/node_pb.js";

/** What a workload can run out of. CPU is not among them: past that limit it only waits. */
export type Limit = "memory" | "processes" | "disk";

/** Under gVisor an idle process takes nearly 1 MiB, which leaves half of the memory for real work. */
const MIB_PER_PROCESS = 2;
const FEWEST_PROCESSES = 128;
const MOST_PROCESSES = 4096;

/**
 * How many processes and threads a guest may have. The figure grows with its memory, so that a fork
 * bomb meets this limit, which refuses a fork, before it meets that one, which kills.
 */
export function processLimit({ memMib }: Resources): number {
  const affordable = Math.floor(Number(memMib) / MIB_PER_PROCESS);
  return Math.min(Math.max(affordable, FEWEST_PROCESSES), MOST_PROCESSES);
}

/** What the guest agent must know in order to enforce the limits. */
export function guestLimits(kernel: Kernel, resources: Resources) {
  return { kernel, memoryMib: resources.memMib, processLimit: processLimit(resources) };
}

/** Room for gVisor and the guest agent, and for what a greedy process takes before it is killed. */
const GVISOR_OVERHEAD_MIB = 256n;
/** gVisor and the host's kernel also spend a share of all memory on keeping track of it. */
const GVISOR_BOOKKEEPING_SHARE = 32n;

/** The most that a gVisor sandbox takes of its host's memory, with its cached files. */
export function sandboxMemoryMib({ memMib }: Resources): bigint {
  return memMib + memMib / GVISOR_BOOKKEEPING_SHARE + GVISOR_OVERHEAD_MIB;
}

const KERNEL_STATE_MIB = 64n;

/** The most that a pause writes out: memory and cached writes, which share one limit, and the kernel's state. */
export function bytesToWriteOut(resources: Resources): number {
  return Number((sandboxMemoryMib(resources) + KERNEL_STATE_MIB) << 20n);
}

/** Room for the kernel and the guest agent, and for what a greedy process takes before it is killed. */
const VM_OVERHEAD_MIB = 192n;
/** A kernel also spends a share of all memory on keeping track of it. */
const BOOKKEEPING_SHARE = 48n;

/** The memory with which a guest that has a kernel of its own is booted, in whole huge pages. */
export function vmMemoryMib({ memMib }: Resources): bigint {
  const mib = memMib + memMib / BOOKKEEPING_SHARE + VM_OVERHEAD_MIB;
  return mib + (mib % 2n);
}

/** A sample seldom falls on the very moment of a refused fork, so nearly full counts as full. */
export function isAtProcessLimit(count: number, resources: Resources): boolean {
  return count >= 0.9 * processLimit(resources);
}

/** The limits that are marked as reached, the gravest first. */
export function reached(marks: Partial<Record<Limit, boolean>>): Limit[] {
  return (["memory", "processes", "disk"] as const).filter((limit) => marks[limit]);
}

/** Says what happened and what to do, in words that follow "it". */
export function explainLimit(limit: Limit, resources: Resources): string {
  return {
    memory: `ran out of memory: mem_mib is ${resources.memMib}. Use less, or raise that with "barista update --mem-mib"`,
    processes: `ran up against its limit of ${processLimit(resources)} processes and threads, which grows with mem_mib. End some, or create an instance with more`,
    disk: `filled its disk: disk_mib is ${resources.diskMib}. Delete files, or raise that with "barista update --disk-mib"`,
  }[limit];
}
