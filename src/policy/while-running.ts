import { EventType, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import type { Context } from "./repeat.js";

/** Calls `begin` for each stretch that an instance is RUNNING, with a signal that aborts at its end. */
export function whileRunning(
  context: Context,
  begin: (stretch: Context, record: InstanceRecord) => void,
): void {
  const { journal } = context.services;
  const stretches = new Map<string, AbortController>();

  function update(instanceId: string, state: InstanceState): void {
    stretches.get(instanceId)?.abort();
    stretches.delete(instanceId);
    if (state !== InstanceState.RUNNING || context.signal.aborted) return;
    const stretch = new AbortController();
    stretches.set(instanceId, stretch);
    begin({ ...context, signal: stretch.signal }, journal.read.instance(instanceId));
  }

  journal.on("event", ({ type, instanceId, state }) => {
    if (type === EventType.STATE_CHANGED) update(instanceId, state);
  });
  for (const record of journal.read.instances([InstanceState.RUNNING])) {
    update(idOf(record), InstanceState.RUNNING);
  }
  context.signal.addEventListener("abort", () => {
    for (const stretch of stretches.values()) stretch.abort();
  });
}
