import { create } from "@bufbuild/protobuf";
import pLimit from "p-limit";
import { BaristaError } from "../core/errors.js";
import { HOLDING_STATES, isWaking } from "../core/states.js";
import type { Trigger } from "../engine/verb.js";
import type { Operation } from "../gen/barista/node/v1alpha1/node_pb.js";
import {
  ErrorReason,
  EventType,
  InstanceState,
  OperationSchema,
  OperationState,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Capacity } from "../instances/admission/capacity.js";
import type { Standbys } from "../instances/standbys.js";
import type { Lifecycle } from "../instances/verbs/index.js";
import type { Journal } from "../journal/journal.js";
import { idOf } from "../journal/records.js";

/** Saves are bound by the disk, so more at once would only finish fewer before a timeout. */
const AT_ONCE = 4;

interface Parts extends Lifecycle {
  journal: Journal;
  capacity: Capacity;
}

const AT_REST = new Error("The instance has no sandbox.");

/** Pauses every instance that runs or is about to, and marks it to be resumed at the next start. */
export async function drain(parts: Parts & { standbys: Standbys }): Promise<Operation[]> {
  const { journal, capacity } = parts;
  const inTurn = pLimit(AT_ONCE);
  capacity.drains++;
  try {
    // A start that was admitted just before is in the journal once this commit's turn has come.
    const records = await journal.commit((tx) => tx.read.instances(HOLDING_STATES));
    const pauses = await Promise.all(records.map((it) => inTurn(drainOne, parts, idOf(it))));
    await parts.standbys.dropAll();
    return pauses.filter((operation) => operation !== undefined);
  } finally {
    capacity.drains--;
    capacity.isDrained = true;
  }
}

async function drainOne({ journal, engine, verbs }: Parts, instanceId: string) {
  const trigger: Trigger = ({ tx, draft }) => {
    const record = tx.edit(instanceId);
    if (!HOLDING_STATES.includes(record.instance.state)) throw AT_REST;
    draft.notes.trigger = "the drain";
    record.resumeAtStart = true;
  };
  try {
    const { opId } = await engine.submit(
      verbs.pause,
      { instanceId },
      { trigger, queueMs: Infinity },
    );
    await engine.idle(instanceId);
    return journal.read.operation(opId).operation;
  } catch (caught) {
    if (caught === AT_REST) return undefined;
    const { reason, message } = BaristaError.from(caught);
    const refused = { kind: verbs.pause.kind, instanceId, error: { reason, message } };
    return create(OperationSchema, { ...refused, state: OperationState.FAILED });
  }
}

/** After a drain only a client can have an instance run, and that shows that the node is to go on. */
export function watchForEndOfDrain({ journal, capacity }: Parts): void {
  journal.on("event", ({ type, state }) => {
    if (type === EventType.STATE_CHANGED && isWaking(state)) capacity.isDrained = false;
  });
}

/** Resumes an instance that a drain or a full disk has paused, unless it has run since. */
export async function resumeMarked(
  { journal, engine, verbs }: Parts,
  value: string,
  cause: string,
) {
  const { instance, resumeAtStart } = journal.read.instance(value);
  if (!resumeAtStart || instance.state !== InstanceState.PAUSED) return;
  const trigger: Trigger = ({ draft }) => {
    draft.notes.trigger = cause;
  };
  await engine.submit(verbs.resume, { target: { case: "instanceId", value } }, { trigger });
}

/**
 * Resumes all the marked instances, as a node does when it starts. One that cannot be resumed now
 * keeps its mark. It returns those that were refused for want of room.
 */
export async function resumeDrained(parts: Parts, signal: AbortSignal): Promise<string[]> {
  const { journal, engine } = parts;
  async function resumeOne(instanceId: string): Promise<void> {
    await engine.idle(instanceId);
    if (!signal.aborted) await resumeMarked(parts, instanceId, "the end of the drain");
    await engine.idle(instanceId);
  }

  const ids: string[] = [];
  for (const record of journal.read.scanInstances([InstanceState.PAUSING, InstanceState.PAUSED])) {
    if (record.resumeAtStart) ids.push(idOf(record));
  }
  const inTurn = pLimit(AT_ONCE);
  const outcomes = await Promise.allSettled(ids.map((id) => inTurn(resumeOne, id)));
  const lackRoom: string[] = [];
  // Those that were refused may fit now that the others have given back the space of their images.
  for (const id of ids.filter((_, at) => outcomes[at]?.status === "rejected")) {
    await resumeOne(id).catch(async (error) => {
      const { reason, message } = BaristaError.from(error);
      if (reason === ErrorReason.RESOURCES_EXHAUSTED) lackRoom.push(id);
      await journal.degrade(id, `it stays paused after the drain: ${message}`).catch(() => {});
    });
  }
  return lackRoom;
}
