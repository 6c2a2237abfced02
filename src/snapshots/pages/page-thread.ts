// Runs one job on the page store, and ends.
import { setPriority } from "node:os";
import { parentPort, workerData } from "node:worker_threads";
import { messageOf } from "../../core/errors.js";
import { Damage } from "./framing.js";
import { runJob } from "./jobs.js";
import type { JobOrder, JobReply } from "./page-store.js";

/** On a node that always has a wake in progress, a chore still gets this share of the time. */
const MAX_WAIT_MS = 2000;
const WORK_BETWEEN_WAITS_MS = 200;
const LOOK_GAP_MS = 20;
/** The lowest priority of all would never finish on a busy host. */
const CHORE_NICENESS = 5;

const { dir, name, args, cancelled, waking }: JobOrder = workerData;
let worksUntil = 0;

function breathe(): void {
  const began = performance.now();
  for (let now = began; !Atomics.load(cancelled, 0); now = performance.now()) {
    if (now - began > MAX_WAIT_MS) worksUntil = now + WORK_BETWEEN_WAITS_MS;
    if (!waking || !Atomics.load(waking, 0) || now < worksUntil) return;
    Atomics.wait(cancelled, 0, 0, LOOK_GAP_MS);
  }
  throw new Error("The job was cancelled.");
}

// On Linux a priority belongs to one thread.
if (waking) setPriority(CHORE_NICENESS);

let reply: JobReply;
try {
  reply = { result: runJob({ dir, breathe }, name, args) };
} catch (error) {
  reply = { failure: messageOf(error), isDamage: error instanceof Damage };
}
parentPort?.postMessage(reply);
