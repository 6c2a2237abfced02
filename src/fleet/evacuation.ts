import { create } from "@bufbuild/protobuf";
import pLimit from "p-limit";
import { BaristaError } from "../core/errors.js";
import { EXISTING_STATES, isUp } from "../core/states.js";
import { endOf } from "../engine/progress.js";
import {
  InstanceState,
  type Operation,
  OperationSchema,
  OperationState,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { idOf } from "../journal/records.js";
import { isHelper } from "../upkeep/helpers.js";

import type { Fleet } from "./fleet.js";

const MOVES_AT_ONCE = 4;

/** Moves away every instance that can go, those that run first. Meanwhile no other comes here. */
export async function evacuateNode<T>(
  fleet: Fleet,
  then: () => Promise<T[]>,
): Promise<(Operation | T)[]> {
  const { journal, engine, members } = fleet.needs;
  const moveOne = async (instanceId: string): Promise<Operation | []> => {
    const record = fleet.holdings.find(instanceId);
    if (!record || record.instance.state === InstanceState.DESTROYED) return [];
    try {
      const node = await fleet.destinations.destinationFor(record, "");
      return await endOf(
        journal,
        (await engine.submit(fleet.verbs.move, { instanceId, node })).opId,
      );
    } catch (caught) {
      const { reason, message } = BaristaError.from(caught);
      return create(OperationSchema, {
        kind: "move",
        instanceId,
        state: OperationState.FAILED,
        error: { reason, message },
      });
    }
  };
  fleet.destinations.isEvacuating = true;
  try {
    await members.announce(await fleet.destinations.self());
    const records = [...journal.read.scanInstances(EXISTING_STATES)].filter((it) => !isHelper(it));
    records.sort((a, b) => Number(isUp(b.instance.state)) - Number(isUp(a.instance.state)));
    const inTurn = pLimit(MOVES_AT_ONCE);
    const moves = await Promise.all(records.map((it) => inTurn(moveOne, idOf(it))));
    return [...moves.flat(), ...(await then())];
  } finally {
    fleet.destinations.isEvacuating = false;
  }
}
