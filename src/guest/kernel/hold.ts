// Saved memory includes the kernel's clock and the state of its random numbers. The workload must not
// use either before the restore duties have renewed them, so its cgroups are frozen before a save.

import { existsSync, readdirSync, writeFileSync } from "node:fs";
import { attempt, readOrEmpty } from "../errors.js";
import { INSTANCE_CGROUP } from "./meters.js";
import { afterRunningFor } from "./running-time.js";

const ROOT = "/sys/fs/cgroup";
/** The duties may never come, as when the node dies. The session must then go on without them. */
const LONGEST_HOLD_MS = 60_000;
const TICK_MS = 1000;

let hold: { groups: string[]; cancel(): void } | undefined;

export function holdWorkload(): void {
  if (!existsSync(`${INSTANCE_CGROUP}/cgroup.freeze`)) return;
  hold?.cancel();
  // A workload may have made groups of its own, and have frozen some itself.
  const groups =
    hold?.groups ??
    readdirSync(ROOT)
      .map((name) => `${ROOT}/${name}`)
      .filter(isThawed);
  hold = { groups, cancel: afterRunningFor(LONGEST_HOLD_MS, releaseWorkload, TICK_MS) };
  // If this fails, the agent must not freeze itself.
  writeFileSync(`${ROOT}/cgroup.procs`, String(process.pid));
  for (const group of groups) setFrozen(group, 1);
}

/** Says whether the workload was held. */
export function releaseWorkload(): boolean {
  if (!hold) return false;
  const { groups, cancel } = hold;
  hold = undefined;
  cancel();
  for (const group of groups) setFrozen(group, 0);
  moveTo(INSTANCE_CGROUP, process.pid);
  return true;
}

/** A process that the agent starts during a hold begins outside the frozen groups. */
export function holdNewProcess(pid: number): void {
  if (hold) moveTo(INSTANCE_CGROUP, pid);
}

function isThawed(group: string): boolean {
  return readOrEmpty(`${group}/cgroup.freeze`).trim() === "0";
}

function setFrozen(group: string, value: 0 | 1): void {
  attempt(`freeze or thaw ${group}`, () => writeFileSync(`${group}/cgroup.freeze`, String(value)));
}

function moveTo(group: string, pid: number): void {
  attempt(`join ${group}`, () => writeFileSync(`${group}/cgroup.procs`, String(pid)));
}
