import type { Limits } from "../../host/cgroup.js";
import {
  isAtProcessLimit,
  type Limit,
  processLimit,
  reached,
  sandboxMemoryMib,
} from "../limits.js";
import type { Paths } from "../local/paths.js";
import type { Sandbox } from "../runtime.js";
import { isDiskFull } from "./disk.js";

/** A guest's process takes two host tasks, and more while it has threads, waits for the disk or forks. */
const HOST_TASKS_PER_PROCESS = 8;
const OVERHEAD_TASKS = 256;

/**
 * What the host allows a sandbox. gVisor does not survive a refused thread, so its own limit on the
 * guest's processes comes well before the one here. Nor does it survive a kill for memory.
 */
export function hostLimits({ resources }: Sandbox, lentBytes = 0): Limits {
  const mib = sandboxMemoryMib(resources);
  return {
    memoryBytes: (mib << 20n) + BigInt(Math.ceil(lentBytes)),
    waitsForMemory: true,
    cpus: resources.vcpu,
    tasks: HOST_TASKS_PER_PROCESS * processLimit(resources) + OVERHEAD_TASKS,
  };
}

/** The cgroup and its counters outlast the sandbox's processes, and the node's. */
export async function limitsReached(sandbox: Sandbox, paths: Paths): Promise<Limit[]> {
  const cgroup = paths.cgroup(sandbox.instanceId);
  const [{ oomKills, refusedTasks }, pids, disk] = await Promise.all([
    cgroup.breaches(),
    cgroup.pids(),
    isDiskFull(paths.runDir(sandbox.instanceId)),
  ]);
  // gVisor does not count the forks that it refuses. It has two host processes for each of the guest's,
  // and keeps those for reuse, so their number shows the most that the guest has had at once.
  const processes = refusedTasks > 0 || isAtProcessLimit(pids.length / 2, sandbox.bootResources);
  return reached({ memory: oomKills > 0, processes, disk });
}
