import type { GuestChannel } from "../../channel/guest-channel.js";
import { guestUnreachable, quoteGuest } from "../../channel/guest-errors.js";
import { BaristaError, invalid } from "../../core/errors.js";
import { milestone } from "../../core/milestones.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { InstanceRecord } from "../../journal/records.js";
import { INNER_ADDRESS } from "../../network/inner-addresses.js";
import type { Runtime } from "../../runtimes/runtime.js";
import type { Run } from "../verb.js";

const AGENT_TIMEOUT_MS = 60_000;

/** Chooses the current bundle and the inner addresses for the boot that the next step makes. */
export function planBoot(run: Run): void {
  checkIsolation(run);
  const { runtime, id } = run.target;
  run.store((tx) => chooseForBoot(tx.edit(id), runtime));
}

export function chooseForBoot(record: InstanceRecord, runtime: Runtime): void {
  record.bundleRef = runtime.bundleRef;
  record.instance.bootResources = undefined;
  record.guestAddress = runtime.capabilities.nodeNetwork ? INNER_ADDRESS : "";
}

/** A host can lose its KVM between two boots of an instance. */
export function checkIsolation({ target: { record, runtime } }: Run): void {
  if (!record.requiresHardwareIsolation || runtime.capabilities.hardwareIsolation) return;
  throw new BaristaError(
    ErrorReason.CAPABILITY_MISSING,
    `The instance requires hardware isolation, which the ${runtime.name} runtime no longer has. "barista node info" says why.`,
  );
}

/** Boots the instance's disk, and waits until the workload has started. */
export async function coldBoot(run: Run): Promise<void> {
  const { target, signal } = run;
  const { runtime, sandbox } = target;
  sandbox.bootstrap.authority = await target.authority();
  await runtime.prepare(sandbox, {}, signal);
  const { shortfall } = await runtime.go(sandbox, {}, signal);
  if (shortfall) run.degrade(shortfall);
  milestone("The runtime starts the guest");
  await untilAgentAnswers(target.channel, signal);
  milestone("The agent boots, starts the workload and answers");
  run.store((tx) => {
    const record = tx.edit(target.id);
    record.incarnation = run.operation.opId;
    record.instance.lastLimit = undefined;
  });
}

export async function untilAgentAnswers(channel: GuestChannel, signal: AbortSignal): Promise<void> {
  // On a busy host an agent may take longer to listen than a call waits for a connection.
  channel.connected(AGENT_TIMEOUT_MS).catch(() => {});
  const { startError } = await channel.client
    .health({}, { signal, timeoutMs: AGENT_TIMEOUT_MS })
    .catch((error) => Promise.reject(guestUnreachable(error)));
  if (startError) throw invalid(`The workload could not be started: ${quoteGuest(startError)}`);
}
