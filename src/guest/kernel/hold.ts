// Saved memory includes the kernel's clock and the state of its random numbers. The workload must not
// use either before the restore duties have renewed them, so its cgroups are frozen before a save.
//
// The first clients of a restored workload wait for the release, and then share its processor. So the
// release only thaws, and the agent puts off the rest of its work until the hold's next tick.

import { closeSync, existsSync, openSync, readdirSync, writeFileSync } from "node:fs";
import { attempt, readOrEmpty } from "../errors.js";
import { libc } from "./libc.js";
import { INSTANCE_CGROUP } from "./meters.js";

const ROOT = "/sys/fs/cgroup";
const TICK_MS = 1000;
/** The duties may never come, as when the node dies. The session must then go on without them. */
const MOST_TICKS = 60;
const [THAWED, FROZEN] = [Buffer.from("0"), Buffer.from("1")];

interface Hold {
  /** The open `cgroup.freeze` of each group. */
  switches: number[];
  isReleased: boolean;
  timer: NodeJS.Timeout;
}

let hold: Hold | undefined;

export function holdWorkload(): void {
  if (!existsSync(`${INSTANCE_CGROUP}/cgroup.freeze`)) return;
  finishRelease();
  // If this fails, the agent must not freeze itself.
  writeFileSync(`${ROOT}/cgroup.procs`, String(process.pid));
  clearInterval(hold?.timer);
  // The clock jumps across a restore, so ticks are counted instead.
  let ticks = 0;
  const timer = setInterval(() => {
    if (++ticks === MOST_TICKS) releaseWorkload();
    finishRelease();
  }, TICK_MS);
  hold = { switches: hold?.switches ?? openSwitches(), isReleased: false, timer };
  setAll(hold.switches, FROZEN);
}

/** Says whether the workload was held. */
export function releaseWorkload(): boolean {
  if (!hold || hold.isReleased) return false;
  hold.isReleased = true;
  setAll(hold.switches, THAWED);
  return true;
}

/** Whether the workload is held, or has only just been released. */
export function isGivingWay(): boolean {
  return hold !== undefined;
}

/** After a release, has the agent go back into the instance's cgroup, as it must before it starts a process. */
export function finishRelease(): void {
  if (!hold?.isReleased) return;
  clearInterval(hold.timer);
  for (const fd of hold.switches) closeSync(fd);
  hold = undefined;
  joinInstance(process.pid);
}

/** A process that the agent starts during a hold begins outside the frozen groups. */
export function holdNewProcess(pid: number): void {
  if (hold) joinInstance(pid);
}

/** A workload may have made groups of its own, and have frozen some itself. */
function openSwitches(): number[] {
  return readdirSync(ROOT)
    .map((name) => `${ROOT}/${name}/cgroup.freeze`)
    .filter((path) => readOrEmpty(path).trim() === "0")
    .flatMap((path) => attempt(`open ${path}`, () => openSync(path, "w")) ?? []);
}

function setAll(switches: number[], state: Buffer): void {
  for (const fd of switches) attempt("freeze or thaw a cgroup", () => libc.write(fd, state, 1));
}

function joinInstance(pid: number): void {
  attempt(`join ${INSTANCE_CGROUP}`, () =>
    writeFileSync(`${INSTANCE_CGROUP}/cgroup.procs`, String(pid)),
  );
}
