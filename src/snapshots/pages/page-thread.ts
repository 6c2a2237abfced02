// Runs one job on the page store, and ends.
import { setPriority } from "node:os";
import { parentPort, workerData } from "node:worker_threads";
import { messageOf } from "../../core/errors.js";
import { Damage } from "./framing.js";
import { runJob } from "./jobs.js";
import type { JobOutcome, JobReply, JobRequest } from "./page-store.js";
import { createThrottle } from "./throttle.js";

/** The lowest priority of all would never finish on a busy host. */
const BACKGROUND_NICENESS = 5;

const { dir, claimedPath, name, args, cancelled, waking }: JobRequest = workerData;

// On Linux a priority belongs to one thread.
if (waking) setPriority(BACKGROUND_NICENESS);

const findings: string[] = [];
const report = (finding: string) => void findings.push(finding);
let outcome: JobOutcome;
try {
  outcome = {
    result: runJob(
      { dir, claimedPath, throttle: createThrottle({ cancelled, waking }), report },
      name,
      args,
    ),
  };
} catch (error) {
  outcome = { failure: messageOf(error), isDamage: error instanceof Damage };
}
parentPort?.postMessage({ ...outcome, findings } satisfies JobReply);
