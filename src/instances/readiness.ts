import { on } from "node:events";
import type { Clock } from "../core/clock.js";
import { withTimeout } from "../core/deadline.js";
import { BaristaError } from "../core/errors.js";
import { RESTING_STATES } from "../core/states.js";
import type { Event, Instance } from "../gen/barista/node/v1alpha1/node_pb.js";
import { ErrorReason, EventType, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../journal/journal.js";
import type { InstanceRecord } from "../journal/records.js";

const DEFAULT_TIMEOUT_MS = 300_000;
/** An instance stays in these states until somebody asks for something. */
const AT_REST = [...RESTING_STATES, InstanceState.FAILED, InstanceState.DESTROYED];

export const isReady = ({ state, ready }: Instance) => state === InstanceState.RUNNING && ready;

/** Resolves at the next change of the instance's state or readiness. */
export async function nextChange(journal: Journal, id: string, signal: AbortSignal): Promise<void> {
  const changes = [EventType.STATE_CHANGED, EventType.READY_CHANGED];
  for await (const [event] of on(journal, "event", { signal }) as AsyncIterable<[Event]>) {
    if (event.instanceId === id && changes.includes(event.type)) return;
  }
}

/** Gives the instance once it is ready, or once it has come to rest without being so. */
export function untilReadyOrAtRest(
  journal: Journal,
  clock: Clock,
  id: string,
  askedMs: number,
  signal: AbortSignal,
): Promise<InstanceRecord> {
  const timeoutMs = askedMs || DEFAULT_TIMEOUT_MS;
  const message = `Instance ${id} is not ready after ${timeoutMs / 1000} s. Run its ready command with "barista exec" to see why it fails.`;
  return withTimeout(
    clock,
    timeoutMs,
    new BaristaError(ErrorReason.READY_TIMEOUT, message),
    async (timeout) => {
      const patience = AbortSignal.any([signal, timeout]);
      for (;;) {
        const record = journal.read.instance(id);
        if (isReady(record.instance) || AT_REST.includes(record.instance.state)) return record;
        await nextChange(journal, id, patience).catch(() => patience.throwIfAborted());
      }
    },
  );
}

/** Says why an instance that has come to rest is not ready. */
export function notReady({ spec, state, stopReason }: Instance): BaristaError {
  const id = spec?.instanceId;
  const how = stopReason?.detail || `exit code ${stopReason?.exitCode ?? "unknown"}`;
  const message =
    stopReason && !stopReason.requested
      ? `Instance ${id} stopped before it was ready: ${how}. Check its command.`
      : `Instance ${id} is ${InstanceState[state]}, so it will not become ready. Start or resume it.`;
  return new BaristaError(ErrorReason.NOT_READY, message);
}
