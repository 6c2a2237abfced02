import { guestUnreachable, quoteGuest } from "../../channel/guest-errors.js";
import { BaristaError, invalid } from "../../core/errors.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Run } from "../run.js";
import { sandboxOf } from "../sandboxes.js";

const AGENT_TIMEOUT_MS = 60_000;

/** Chooses the current bundle for the boot that the next step makes. */
export function pinBundle(run: Run): void {
  checkIsolation(run);
  const { bundleRef } = run.runtime;
  run.store((tx) => {
    tx.edit(run.instanceId).bundleRef = bundleRef;
  });
}

/** A host can lose its KVM between two boots of an instance. */
export function checkIsolation({ record, runtime }: Run): void {
  if (!record.requiresHardwareIsolation || runtime.capabilities.hardwareIsolation) return;
  throw new BaristaError(
    ErrorReason.CAPABILITY_MISSING,
    `The instance requires hardware isolation, which the ${runtime.name} runtime no longer has. "barista node info" says why.`,
  );
}

/** Boots the instance's disk, and waits until the workload has started. */
export async function coldBoot(run: Run): Promise<void> {
  const { record, runtime, services, signal } = run;
  await runtime.prepare(sandboxOf(record), {}, signal);
  const { shortfall } = await runtime.go(sandboxOf(record), {}, signal);
  if (shortfall) run.degrade(shortfall);
  run.store((tx) => {
    tx.edit(run.instanceId).incarnation = run.operation.opId;
  });

  run.store((tx) => {
    tx.edit(run.instanceId).instance.lastLimit = undefined;
  });

  const channel = services.sandboxes.channelTo(record);
  // On a busy host an agent may take longer to listen than a call waits for a connection.
  channel.connected(AGENT_TIMEOUT_MS).catch(() => {});
  const { startError } = await channel.client
    .health({}, { signal, timeoutMs: AGENT_TIMEOUT_MS })
    .catch((error) => Promise.reject(guestUnreachable(error)));
  if (startError) throw invalid(`The workload could not be started: ${quoteGuest(startError)}`);
}
