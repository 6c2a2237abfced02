import { EventType, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import type { Context } from "./repeat.js";

/** How long a restored guest is left to its workload's first clients. Its agent keeps all news. */
const QUIET_MS = 500;

export interface Stretch extends Context {
  /** Resolves once the agent may be asked for what is not urgent. It never rejects. */
  settled: Promise<void>;
}

/** Calls `begin` for each stretch that an instance is RUNNING, with a signal that aborts at its end. */
export function whileRunning(
  context: Context,
  begin: (stretch: Stretch, record: InstanceRecord) => void,
): void {
  const { journal, clock } = context.services;
  const restored = new Set<string>();
  const stretches = new Map<string, AbortController>();

  function update(instanceId: string, state: InstanceState): void {
    stretches.get(instanceId)?.abort();
    stretches.delete(instanceId);
    const isRestored = restored.delete(instanceId);
    if (state !== InstanceState.RUNNING || context.signal.aborted) return;
    const stretch = new AbortController();
    stretches.set(instanceId, stretch);
    const { signal } = stretch;
    const settled = isRestored ? clock.sleep(QUIET_MS, signal).catch(() => {}) : Promise.resolve();
    begin({ ...context, signal, settled }, journal.read.instance(instanceId));
  }

  journal.on("event", ({ type, instanceId, state }) => {
    if (type === EventType.RESTORED) restored.add(instanceId);
    if (type === EventType.STATE_CHANGED) update(instanceId, state);
  });
  for (const record of journal.read.instances([InstanceState.RUNNING])) {
    update(idOf(record), InstanceState.RUNNING);
  }
  context.signal.addEventListener("abort", () => {
    for (const stretch of stretches.values()) stretch.abort();
  });
}
