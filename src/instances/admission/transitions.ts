import { create, type MessageInitShape } from "@bufbuild/protobuf";
import type { Transition } from "../../core/states.js";
import {
  beginTransition,
  displayName,
  HOLDING_STATES,
  heldError,
  isUp,
  isWaking,
  RESTING_STATES,
  wrongState,
} from "../../core/states.js";
import type { Admission } from "../../engine/verb.js";
import {
  ErrorReason,
  EventType,
  InstanceNetworkSchema,
  InstanceState as State,
  StopReasonSchema,
  TtlAction,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { InstanceRecord, OperationRecord } from "../../journal/records.js";
import { deadlineOf, idOf } from "../../journal/records.js";
import type { Transaction } from "../../journal/transaction.js";
import { volumesOf } from "./mounts.js";

/** Makes the instance the operation's, unless another operation is at work on it. */
export function claim(admission: Admission, idOrName: string): InstanceRecord {
  const record = admission.tx.read.instance(idOrName);
  admission.claim(idOf(record), displayName(record.instance));
  admission.draft.fromState = record.instance.state;
  return record;
}

/** Moves the claimed instance into the verb's transitional state, and gives its record to edit. */
export function begin({ tx, draft }: Admission, verb: Transition): InstanceRecord {
  const record = tx.edit(draft.operation.instanceId);
  const state = beginTransition(record.instance, verb);
  if (record.instance.state === State.FAILED) checkRetry(record, verb);
  if (isWaking(state)) {
    if (record.instance.held) throw heldError(record.instance);
    dropLapsedDeadline(record, tx.nowMs);
    record.wokeWithoutMemory = false;
  }
  enter(tx, draft, state);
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
  { operation: { instanceId, opId }, failure, notes, fromState }: OperationRecord,
  state: State,
  stopReason?: MessageInitShape<typeof StopReasonSchema>,
): void {
  const record = tx.edit(instanceId);
  const { instance, address } = record;
  instance.state = state;
  // After an operation that never began, what the bucket has is as current as it was.
  const isAsItWas = notes.isUntouched && state === fromState;
  if (RESTING_STATES.includes(state) && !isAsItWas) record.restOpId = opId;
  for (const name of HOLDING_STATES.includes(state) || isAsItWas
    ? []
    : volumesOf(record, "written"))
    tx.projects.putVolumeVersion(instance.project, name, `${opId} ${state}`);
  record.resumeAtStart &&= [State.PAUSING, State.PAUSED, State.RESUMING].includes(state);
  instance.stopReason = stopReason && create(StopReasonSchema, stopReason);
  instance.failedOpId = state === State.FAILED ? opId : "";
  instance.failure = state === State.FAILED ? failure : undefined;
  if (state === State.DESTROYED) record.address = "";
  record.addressIsNew &&= state !== State.RUNNING;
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
