// Decides when an instance sleeps, wakes or ends. Nothing here reads a clock or changes anything.

import { timestampMs } from "@bufbuild/protobuf/wkt";
import { isUp, RESTING_STATES } from "../core/states.js";
import { InstanceState as State, TtlAction } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { InstanceRecord } from "../journal/records.js";
import { deadlineOf } from "../journal/records.js";
import { leasedUntilMs } from "./leases.js";
import type { UseSummary } from "./uses.js";

const WARNING_LEAD_MS = 60_000;
const MAX_TIMESTAMP_MS = Date.UTC(9999, 11, 31);

export type Cause = "the TTL" | "the deadline" | "the idle declaration" | "the alarm";
export type Ending = "pause" | "stop" | "destroy";

export type Action = { cause: Cause; atMs: number } & (
  | { kind: Ending | "resume" | "start" }
  | { kind: "warn"; ending: Ending; endMs: number }
  /** Only takes the deadline or the alarm away, since there is nothing for it to do. */
  | { kind: "clear" }
);

/** What has come of earlier actions. */
export interface History {
  /** The end of which a warning has been given. */
  warnedOfMs: Partial<Record<Cause, number>>;
  /** An action that was refused waits until then, and so does not hide the others. */
  retryAtMs: Partial<Record<Cause, number>>;
}

/** What happens to the instance next, and when, if nobody does anything before. */
export function nextAction(
  record: InstanceRecord,
  uses: UseSummary,
  history: History,
  nowMs: number,
): Action | undefined {
  const candidates = [
    forAlarm(record),
    forDeadline(record, history),
    forIdleness(record, uses),
    forTtl(record, uses, history, nowMs),
  ];
  return candidates
    .filter((action) => action !== undefined)
    .map((it) => ({ ...it, atMs: Math.max(it.atMs, history.retryAtMs[it.cause] ?? 0) }))
    .sort((a, b) => a.atMs - b.atMs)[0];
}

/** When the TTL ends if the instance is not used again. Only one that is up with a TTL has such a time. */
export function ttlEndMs(
  record: InstanceRecord,
  uses: UseSummary,
  nowMs: number,
): number | undefined {
  const { state, policy } = record.instance;
  if (!isUp(state) || !policy?.ttlSeconds) return undefined;
  const idleSinceMs = Math.max(uses.holds > 0 ? nowMs : uses.lastUseMs, uses.startupEndMs ?? 0);
  const endMs = Math.min(idleSinceMs + Number(policy.ttlSeconds) * 1000, MAX_TIMESTAMP_MS);
  return Math.max(endMs, leasedUntilMs(record));
}

function forTtl(record: InstanceRecord, uses: UseSummary, history: History, nowMs: number) {
  const { state, policy } = record.instance;
  const endMs = ttlEndMs(record, uses, nowMs);
  if (state !== State.RUNNING || !policy || endMs === undefined) return undefined;
  const leadMs = Math.min(WARNING_LEAD_MS, (Number(policy.ttlSeconds) * 1000) / 4);
  return warnThenEnd("the TTL", endingOf(policy.ttlAction), endMs, leadMs, history);
}

function forIdleness(record: InstanceRecord, uses: UseSummary): Action | undefined {
  const { state, spec } = record.instance;
  const isIdle = state === State.RUNNING && uses.isDeclaredIdle && uses.holds === 0;
  if (!isIdle || spec.idleAction === undefined) return undefined;
  const atMs = Math.max(uses.startupEndMs ?? 0, leasedUntilMs(record));
  return { cause: "the idle declaration", kind: endingOf(spec.idleAction), atMs };
}

function forDeadline(record: InstanceRecord, history: History): Action | undefined {
  const { state } = record.instance;
  const { atMs, action } = deadlineOf(record);
  const cause = "the deadline";
  if (atMs === Infinity || state === State.DESTROYING || state === State.DESTROYED)
    return undefined;
  if (action === TtlAction.DESTROY || state === State.RUNNING) {
    return warnThenEnd(cause, endingOf(action), atMs, WARNING_LEAD_MS, history);
  }
  // An operation in progress, or the end of a drain, may yet leave the instance running.
  const staysDown = [...RESTING_STATES, State.FAILED].includes(state) && !record.resumeAtStart;
  return staysDown ? { cause, kind: "clear", atMs } : undefined;
}

/** In the other states an operation is in progress, and the alarm waits for its end. */
const AT_ALARM: Partial<Record<State, "resume" | "start" | "clear">> = {
  [State.PAUSED]: "resume",
  [State.CREATED]: "start",
  [State.STOPPED]: "start",
  [State.RUNNING]: "clear",
  [State.FAILED]: "clear",
};

function forAlarm({ instance: { wakeAt, state } }: InstanceRecord): Action | undefined {
  const kind = AT_ALARM[state];
  return wakeAt && kind && { cause: "the alarm", kind, atMs: timestampMs(wakeAt) };
}

function warnThenEnd(
  cause: Cause,
  ending: Ending,
  endMs: number,
  leadMs: number,
  history: History,
): Action {
  if (history.warnedOfMs[cause] === endMs) return { cause, kind: ending, atMs: endMs };
  return { cause, kind: "warn", ending, endMs, atMs: endMs - leadMs };
}

function endingOf(action: TtlAction): Ending {
  return action === TtlAction.DESTROY ? "destroy" : action === TtlAction.STOP ? "stop" : "pause";
}
