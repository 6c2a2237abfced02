import { guestUnreachable } from "../../channel/guest-errors.js";
import { SIGTERM } from "../../core/signals.js";
import type { Run } from "../run.js";
import type { Step } from "../verb.js";
import { flushGuest } from "./guest-kernel.js";
import { stopSignalOf } from "./stop-signal.js";

const REPLY_MARGIN_MS = 3000;
const LOGS_TIMEOUT_MS = 2000;

/** Asks the workload to end, and returns its exit code if it does so within the grace period. */
export async function endWorkload(run: Run, graceMs: number): Promise<number | undefined> {
  if (!(await run.runtime.isAlive(run.instanceId))) return undefined;
  const signal = await stopSignalOf(run);
  try {
    const options = { signal: run.signal, timeoutMs: graceMs + REPLY_MARGIN_MS };
    const reply = await run.guest.stopWorkload({ graceMs, signal }, options);
    if ((reply.signal || SIGTERM) !== signal) {
      run.degrade(
        "the workload got SIGTERM, because its guest agent is too old for the image's STOPSIGNAL until the next boot",
      );
    }
    return reply.exit?.code;
  } catch (error) {
    run.degrade(`the workload was killed without notice: ${guestUnreachable(error).message}`);
    return undefined;
  }
}

/** Fetches the output that the node does not have yet. No log is worth failing an operation for. */
export async function collectLogs(run: Run): Promise<void> {
  const options = { signal: run.signal, timeoutMs: LOGS_TIMEOUT_MS };
  await run.services.logs
    .record(run.instanceId, (offset) =>
      run.guest.watchWorkload({ offset, untilNow: true }, options),
    )
    .catch(() => {});
}

/** Ends a sandbox whose memory is not kept. */
export const release: Step = {
  name: "release",
  async run(run) {
    if (await run.runtime.isAlive(run.instanceId)) {
      await Promise.all([collectLogs(run), flushGuest(run, "release")]);
    }
    await run.services.sandboxes.release(run.record);
  },
};
