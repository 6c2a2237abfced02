import { create, type MessageInitShape } from "@bufbuild/protobuf";
import { BaristaError } from "../core/errors.js";
import {
  beginTransition,
  displayName,
  isUp,
  isWaking,
  type Transition,
  wrongState,
} from "../core/states.js";
import {
  ErrorReason,
  EventType,
  InstanceNetworkSchema,
  type Operation,
  InstanceState as State,
  StopReasonSchema,
  TtlAction,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { deadlineOf, type InstanceRecord, idOf } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";
import type { Admission } from "./verb.js";

/** Makes the instance the operation's, unless another operation is at work on it. */
export function claim({ tx, draft }: Admission, idOrName: string): InstanceRecord {
  const record = tx.edit(idOf(tx.read.instance(idOrName)));
  const open = tx.read.openOperationOn(idOf(record))?.operation;
  if (open) throw busy(record, open);
  draft.operation.instanceId = idOf(record);
  draft.fromState = record.instance.state;
  return record;
}

export function busy({ instance }: InstanceRecord, { kind, opId }: Operation): BaristaError {
  return new BaristaError(
    ErrorReason.CONCURRENT_OPERATION,
    `A ${kind} of ${displayName(instance)} is in progress (operation ${opId}). Try again when it has ended.`,
  );
}

/** Claims the instance and moves it into the verb's transitional state. */
export function begin(admission: Admission, idOrName: string, verb: Transition): InstanceRecord {
  const record = claim(admission, idOrName);
  const state = beginTransition(record.instance, verb);
  if (record.instance.state === State.FAILED) checkRetry(record, verb);
  if (isWaking(state)) {
    admission.services.capacity.admit(record);
    dropLapsedDeadline(record, admission.tx.nowMs);
  }
  enter(admission.tx, admission.draft.operation, state);
  return record;
}

/** A deadline to pause or stop lapses if it passes in a sleep. A wake may be the first to see that. */
function dropLapsedDeadline(record: InstanceRecord, nowMs: number): void {
  const { policy, state } = record.instance;
  const { atMs, action } = deadlineOf(record);
  const hasSlept = [State.PAUSED, State.STOPPED].includes(state) && !record.resumeAtStart;
  if (policy && hasSlept && action !== TtlAction.DESTROY && atMs <= nowMs) {
    policy.deadline = undefined;
  }
}

/** A FAILED instance that still has its pause's snapshot is resumed, and any other is started. */
function checkRetry({ instance, pauseSnapshotId }: InstanceRecord, verb: Transition): void {
  if (verb !== (pauseSnapshotId ? "start" : "resume")) return;
  const advice = pauseSnapshotId ? "Its pause is still there, so resume it." : undefined;
  throw wrongState(instance, verb, ErrorReason.INVALID_SPEC, advice);
}

/** Puts the operation's instance in a state, and brings all that depends on the state in line. */
export function enter(
  tx: Transaction,
  { instanceId, opId }: Operation,
  state: State,
  stopReason?: MessageInitShape<typeof StopReasonSchema>,
): void {
  const record = tx.edit(instanceId);
  const { instance, address } = record;
  instance.state = state;
  record.resumeAtStart &&= [State.PAUSING, State.PAUSED, State.RESUMING].includes(state);
  instance.stopReason = stopReason && create(StopReasonSchema, stopReason);
  instance.failedOpId = state === State.FAILED ? opId : "";
  instance.network =
    isUp(state) && address ? create(InstanceNetworkSchema, { address }) : undefined;
  tx.emit({ type: EventType.STATE_CHANGED, instanceId, opId, state, stopReason });

  const needsNoProbe = !instance.spec.process?.readyCmd.length;
  setReady(tx, instanceId, isUp(state) && (instance.ready || needsNoProbe), opId);
}

export function setReady(tx: Transaction, instanceId: string, ready: boolean, opId = ""): void {
  const { instance } = tx.edit(instanceId);
  if (instance.ready === ready) return;
  instance.ready = ready;
  const message = ready ? "ready" : "not ready";
  tx.emit({ type: EventType.READY_CHANGED, instanceId, opId, state: instance.state, message });
}
