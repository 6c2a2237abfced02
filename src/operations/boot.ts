import { guestUnreachable, quoteGuest } from "../channel/guest-errors.js";
import { invalid } from "../core/errors.js";
import type { Run } from "./run.js";
import { sandboxOf } from "./sandboxes.js";

const AGENT_TIMEOUT_MS = 60_000;

/** Boots the instance's disk with the current bundle, and waits until the workload has started. */
export async function coldBoot(run: Run): Promise<void> {
  const { runtime, services, signal } = run;
  const record = { ...run.record, bundleRef: runtime.bundleRef };
  await runtime.boot(sandboxOf(record), signal);
  run.store((tx) => {
    tx.edit(run.instanceId).bundleRef = record.bundleRef;
  });

  const { startError } = await services.sandboxes
    .channelTo(record)
    .client.health({}, { signal, timeoutMs: AGENT_TIMEOUT_MS })
    .catch((error) => Promise.reject(guestUnreachable(error)));
  if (startError) throw invalid(`The workload could not be started: ${quoteGuest(startError)}`);
}
