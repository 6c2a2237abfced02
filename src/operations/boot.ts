import { guestUnreachable, quoteGuest } from "../channel/guest-errors.js";
import { invalid } from "../core/errors.js";
import type { Run } from "./run.js";
import { sandboxOf } from "./sandboxes.js";

const AGENT_TIMEOUT_MS = 60_000;

/** Chooses the current bundle for the boot that the next step makes. */
export function pinBundle(run: Run): void {
  const { bundleRef } = run.runtime;
  run.store((tx) => {
    tx.edit(run.instanceId).bundleRef = bundleRef;
  });
}

/** Boots the instance's disk, and waits until the workload has started. */
export async function coldBoot(run: Run): Promise<void> {
  const { record, runtime, services, signal } = run;
  await runtime.boot(sandboxOf(record), signal);

  const { startError } = await services.sandboxes
    .channelTo(record)
    .client.health({}, { signal, timeoutMs: AGENT_TIMEOUT_MS })
    .catch((error) => Promise.reject(guestUnreachable(error)));
  if (startError) throw invalid(`The workload could not be started: ${quoteGuest(startError)}`);
}
