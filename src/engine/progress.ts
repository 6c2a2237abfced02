// How an operation's progress is stored and followed.
import { EventEmitter, once } from "node:events";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { required } from "../core/required.js";
import { hasEnded } from "../core/states.js";
import type { Operation } from "../gen/barista/node/v1alpha1/node_pb.js";
import { EventType, OperationState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../journal/journal.js";
import type { OperationRecord } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";

/** Announces the operation's next step. */
export function beginStep(tx: Transaction, { operation }: OperationRecord): void {
  const { opId, instanceId, steps } = operation;
  operation.currentStep = steps.find(({ done }) => !done)?.name ?? "";
  tx.emit({ type: EventType.OPERATION_PROGRESS, opId, instanceId, message: operation.currentStep });
}

/** Marks the operation FAILED if it has a failure, and DONE otherwise. */
export function endOperation(tx: Transaction, record: OperationRecord): void {
  const { operation, failure } = record;
  const { opId, instanceId } = operation;
  operation.state = failure ? OperationState.FAILED : OperationState.DONE;
  operation.finishedAt = timestampFromMs(tx.nowMs);
  if (failure) operation.error = failure;
  else operation.currentStep = "";
  // The request may hold secrets, and only its hash is needed from here on.
  record.request = new Uint8Array();
  tx.emit({
    type: EventType.OPERATION_PROGRESS,
    opId,
    instanceId,
    message: failure ? "failed" : "done",
  });
}

/** The operation as it is, and after each change. A slow reader skips to the latest. */
export async function* watchOperation(
  journal: Journal,
  opId: string,
  signal?: AbortSignal,
): AsyncGenerator<Operation> {
  let latest = journal.read.operation(opId).operation;
  const changes = new EventEmitter();
  const update = (operation: Operation) => {
    if (operation.opId !== latest.opId) return;
    latest = operation;
    changes.emit("change");
  };
  journal.on("operation", update);
  try {
    for (;;) {
      const sent = latest;
      yield sent;
      if (hasEnded(sent)) return;
      if (latest === sent) await once(changes, "change", { signal });
    }
  } finally {
    journal.off("operation", update);
  }
}

/** The operation once it is DONE or FAILED. */
export async function endOf(
  journal: Journal,
  opId: string,
  signal?: AbortSignal,
): Promise<Operation> {
  let latest: Operation | undefined;
  for await (latest of watchOperation(journal, opId, signal));
  return required(latest, "an operation");
}
