import { setTimeout } from "node:timers/promises";
import { hasErrno } from "../core/errors.js";
import { readIfPresent } from "./files.js";

/** Whether a process exists and has not yet ended. A zombie has ended. */
export async function isRunning(pid: number): Promise<boolean> {
  const stat = await readIfPresent(`/proc/${pid}/stat`);
  return stat !== undefined && !/\) [ZX] [^)]*$/.test(stat);
}

export function kill(pid: number): void {
  try {
    process.kill(pid, "SIGKILL");
  } catch (error) {
    if (!hasErrno(error, "ESRCH")) throw error;
  }
}

/** Polls for something that has no notification, such as the exit of a process that is not our child. */
export async function pollUntil(
  what: string,
  timeoutMs: number,
  isDone: () => Promise<boolean>,
): Promise<void> {
  const started = performance.now();
  while (!(await isDone())) {
    const waitedMs = performance.now() - started;
    if (waitedMs > timeoutMs) throw new Error(`Waited ${timeoutMs / 1000} s for ${what}.`);
    await setTimeout(Math.min(1 + waitedMs / 20, 100));
  }
}
