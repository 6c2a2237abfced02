import { isUp } from "../core/states.js";
import { EventType, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import type { Journal } from "../journal/journal.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import { Connections } from "./connections.js";
import { findPort } from "./endpoints.js";

/** The connections to the ports of each instance that runs. */
export class Ports {
  readonly #connections = new Map<string, Connections>();

  constructor(
    private readonly journal: Journal,
    private readonly sandboxes: Sandboxes,
  ) {
    journal.on("event", ({ type, instanceId, state }) => {
      if (type !== EventType.STATE_CHANGED) return;
      const connections = this.#connections.get(instanceId);
      if (isUp(state)) return connections?.setFrozen(state === InstanceState.CHECKPOINTING);
      connections?.retire();
      this.#connections.delete(instanceId);
    });
  }

  of(record: InstanceRecord): Connections {
    const id = idOf(record);
    const usesTls = (port: number) => !!findPort(this.journal.read.instance(id), port)?.usesTls;
    const connections =
      this.#connections.get(id) ??
      new Connections(record.address, () => this.sandboxes.channelTo(record), usesTls);
    this.#connections.set(id, connections);
    return connections;
  }
}
