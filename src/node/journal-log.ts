import type { Logger } from "pino";
import { hasEnded } from "../core/states.js";
import {
  ErrorReason,
  EventType,
  InstanceState,
  type Operation,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../journal/journal.js";
import { outcomeOf } from "./outcome.js";

/**
 * Logs each operation's start and end, each change of state and each degradation, once it is
 * durable. Fields are named one by one, so that no request, spec or token can reach the log.
 */
export function logJournal(journal: Journal, log: Logger): void {
  const open = new Set<string>();
  for (const { operation } of journal.read.openOperations()) {
    open.add(operation.opId);
    log.info({ ...idsOf(operation), step: operation.currentStep }, "operation taken up");
  }

  journal.on("operation", (operation) => {
    const { opId, error, currentStep } = operation;
    if (!hasEnded(operation)) {
      if (!open.has(opId)) log.info(idsOf(operation), "operation started");
      open.add(opId);
    } else if (open.delete(opId)) {
      const failure = error && { reason: ErrorReason[error.reason], step: currentStep };
      const fields = { ...idsOf(operation), ...outcomeOf(operation), ...failure };
      log[failure ? "warn" : "info"](fields, "operation ended");
    }
  });

  journal.on("event", ({ type, instanceId, opId, state, message, stopReason }) => {
    const ids = { opId: opId || undefined, instanceId: instanceId || undefined };
    if (type === EventType.STATE_CHANGED) {
      const fields = { ...ids, state: InstanceState[state], stopReason: stopReason?.detail };
      log.info(fields, "state changed");
    }
    if (type === EventType.DEGRADATION) log.warn({ ...ids, detail: unquoted(message) }, "degraded");
  });
}

function idsOf({ opId, kind, instanceId }: Operation) {
  return { opId, kind, instanceId: instanceId || undefined };
}

/** A hook's degradation ends with its output in parentheses, and a hook may print a secret. */
function unquoted(message: string): string {
  return message.replace(/ \(.*\)$/s, "");
}
