import { realpath } from "node:fs/promises";
import { basename, join } from "node:path";
import { namesIn, readIfPresent, unlessMissing } from "../host/files.js";
import { RUN_ROOT } from "../host/machine.js";

export interface Footprint {
  processes: number;
  /** A page that several processes share is divided among them. */
  memoryBytes: number;
}

/** Each of the instance's sandboxes has a cgroup of another name. Those of earlier ones are looked at too. */
const cgroups = new Set<string>();

/** What the host's kernel, and not the node, says is running for an instance. */
export async function footprintOf(instanceId: string): Promise<Footprint> {
  const footprint = { processes: 0, memoryBytes: 0 };
  for (const link of (await namesIn(RUN_ROOT)).filter((name) => name.endsWith(instanceId))) {
    // The tidying after a pause may remove the link at any moment.
    const folder = await unlessMissing(realpath(join(RUN_ROOT, link)));
    if (folder) cgroups.add(basename(folder));
  }
  for (const pid of (await namesIn("/proc")).filter((name) => /^\d+$/.test(name))) {
    const memberships = await readIfPresent(`/proc/${pid}/cgroup`);
    if (![...cgroups].some((name) => memberships?.includes(name))) continue;
    // A process that has ended and awaits its parent runs nothing and has no memory map.
    const kib = /^Pss:\s+(\d+)/m.exec((await readIfPresent(`/proc/${pid}/smaps_rollup`)) ?? "");
    if (!kib) continue;
    footprint.processes += 1;
    footprint.memoryBytes += Number(kib[1]) * 1024;
  }
  return footprint;
}
