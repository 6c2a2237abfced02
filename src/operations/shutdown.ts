import { guestUnreachable } from "../channel/guest-errors.js";
import type { Run } from "./run.js";
import type { Step } from "./verb.js";

const REPLY_MARGIN_MS = 3000;

/** Asks the workload to end, and returns its exit code if it does so within the grace period. */
export async function endWorkload(run: Run, graceMs: number): Promise<number | undefined> {
  if (!(await run.runtime.isAlive(run.instanceId))) return undefined;
  try {
    const options = { signal: run.signal, timeoutMs: graceMs + REPLY_MARGIN_MS };
    return (await run.guest.stopWorkload({ graceMs }, options)).exit?.code;
  } catch (error) {
    run.degrade(`the workload was killed without notice: ${guestUnreachable(error).message}`);
    return undefined;
  }
}

export const release: Step = {
  name: "release",
  run: (run) => run.services.sandboxes.release(run.record),
};
