import { create } from "@bufbuild/protobuf";
import pLimit from "p-limit";
import { BaristaError } from "../core/errors.js";
import { HOLDING_STATES, isWaking } from "../core/states.js";
import {
  ErrorReason,
  EventType,
  InstanceState,
  type Operation,
  OperationSchema,
  OperationState,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Admission } from "../instances/verb.js";
import { pause, resume } from "../instances/verbs/index.js";
import { idOf } from "../journal/records.js";
import { type Context, degrade } from "./repeat.js";

/** Saves are bound by the disk, so more at once would only finish fewer before a timeout. */
const AT_ONCE = 4;

/** Pauses every instance that runs or is about to, and marks it to be resumed at the next start. */
export async function drain(context: Omit<Context, "signal">): Promise<Operation[]> {
  const { journal, capacity } = context.services;
  const inTurn = pLimit(AT_ONCE);
  capacity.drains++;
  try {
    // A start that was admitted just before is in the journal once this commit's turn has come.
    const records = await journal.commit((tx) => tx.read.instances(HOLDING_STATES));
    const pauses = await Promise.all(records.map((it) => inTurn(drainOne, context, idOf(it))));
    return pauses.filter((operation) => operation !== undefined);
  } finally {
    capacity.drains--;
    capacity.isDrained = true;
  }
}

async function drainOne({ services, engine }: Omit<Context, "signal">, instanceId: string) {
  const { read } = services.journal;
  const trigger = ({ tx, draft }: Admission) => {
    draft.notes.trigger = "the drain";
    tx.edit(instanceId).resumeAtStart = true;
  };
  for (;;) {
    await engine.idle(instanceId);
    const { state } = read.instance(instanceId).instance;
    if (!HOLDING_STATES.includes(state)) return undefined;
    try {
      const { opId } = await engine.submit(pause, { instanceId }, { trigger });
      await engine.idle(instanceId);
      return read.operation(opId).operation;
    } catch (caught) {
      const { reason, message } = BaristaError.from(caught);
      const wasOvertaken =
        reason === ErrorReason.CONCURRENT_OPERATION ||
        read.instance(instanceId).instance.state !== state;
      if (wasOvertaken) {
        // The other operation may be in the journal and not yet in the engine.
        await services.clock.sleep(10);
        continue;
      }
      const refused = { kind: pause.kind, instanceId, error: { reason, message } };
      return create(OperationSchema, { ...refused, state: OperationState.FAILED });
    }
  }
}

/** After a drain only a client can have an instance run, and that shows that the node is to go on. */
export function watchForEndOfDrain({ services: { journal, capacity } }: Context): void {
  journal.on("event", ({ type, state }) => {
    if (type === EventType.STATE_CHANGED && isWaking(state)) capacity.isDrained = false;
  });
}

/**
 * Resumes the instances that a drain or a full disk paused. One that cannot be resumed now keeps its
 * mark. It returns those that were refused for want of room.
 */
export async function resumeDrained({ services, engine, signal }: Context): Promise<string[]> {
  const { read } = services.journal;
  const states = [InstanceState.PAUSING, InstanceState.PAUSED];
  const trigger = ({ draft }: Admission) => {
    draft.notes.trigger = "the end of the drain";
  };
  async function resumeOne(value: string): Promise<void> {
    await engine.idle(value);
    const { instance, resumeAtStart } = read.instance(value);
    if (signal.aborted || !resumeAtStart || instance.state !== InstanceState.PAUSED) return;
    await engine.submit(resume, { target: { case: "instanceId", value } }, { trigger });
    await engine.idle(value);
  }

  const ids = read
    .instances(states)
    .filter(({ resumeAtStart }) => resumeAtStart)
    .map(idOf);
  const inTurn = pLimit(AT_ONCE);
  const outcomes = await Promise.allSettled(ids.map((id) => inTurn(resumeOne, id)));
  const lackRoom: string[] = [];
  // Those that were refused may fit now that the others have given back the space of their images.
  for (const id of ids.filter((_, at) => outcomes[at]?.status === "rejected")) {
    await resumeOne(id).catch(async (error) => {
      const { reason, message } = BaristaError.from(error);
      if (reason === ErrorReason.RESOURCES_EXHAUSTED) lackRoom.push(id);
      await degrade(services, id, `it stays paused after the drain: ${message}`).catch(() => {});
    });
  }
  return lackRoom;
}
