import { namesIn, readIfPresent } from "../host/files.js";

export interface Footprint {
  processes: number;
  /** A page that several processes share is divided among them. */
  memoryBytes: number;
}

/** What the host's kernel, and not the node, says is running for an instance. */
export async function footprintOf(instanceId: string): Promise<Footprint> {
  const footprint = { processes: 0, memoryBytes: 0 };
  for (const pid of (await namesIn("/proc")).filter((name) => /^\d+$/.test(name))) {
    if (!(await readIfPresent(`/proc/${pid}/cgroup`))?.includes(instanceId)) continue;
    // A process that has ended and awaits its parent runs nothing and has no memory map.
    const kib = /^Pss:\s+(\d+)/m.exec((await readIfPresent(`/proc/${pid}/smaps_rollup`)) ?? "");
    if (!kib) continue;
    footprint.processes += 1;
    footprint.memoryBytes += Number(kib[1]) * 1024;
  }
  return footprint;
}
