import type { Backups } from "../backups/backups.js";
import { BaristaError, invalid } from "../core/errors.js";
import { isUp } from "../core/states.js";
import { ErrorReason, type Instance, type Member } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Capacity } from "../instances/admission/capacity.js";
import { hasMemory } from "../instances/snapshot-catalog.js";
import type { Journal } from "../journal/journal.js";
import type { InstanceRecord } from "../journal/records.js";
import { checkMovable } from "./leaving.js";
import { addressOf, type Members, nodeIdOf } from "./members.js";
import { choose, type Demand, obstacleOn } from "./placement.js";
import type { Entry } from "./registry.js";

export interface DestinationNeeds {
  nodeId: string;
  journal: Journal;
  members: Members;
  backups: Backups;
  capacity: Capacity;
  cpuClass: string;
  /** This node, as it is now. */
  describe(): Promise<Member>;
}

/** Chooses the nodes to which instances go. */
export class Destinations {
  /** Meanwhile this node takes nothing. */
  isEvacuating = false;

  constructor(private readonly needs: DestinationNeeds) {}

  /** This node if it has room, and otherwise another. */
  async place(demand: Demand, without: string[] = []): Promise<Member | undefined> {
    const { nodeId } = this.needs;
    const self = await this.self();
    if (!without.includes(nodeId) && !obstacleOn(self, demand)) return self;
    return choose(
      (await this.others()).filter((it) => !without.includes(nodeIdOf(it))),
      demand,
    );
  }

  async others(): Promise<Member[]> {
    return (await this.needs.members.all()).filter(
      (it) => nodeIdOf(it) !== this.needs.nodeId && !it.isLost,
    );
  }

  async nodes(): Promise<Member[]> {
    const self = await this.self();
    return (await this.needs.members.all()).map((it) =>
      nodeIdOf(it) === nodeIdOf(self) ? self : it,
    );
  }

  /** The id of the node to which the instance may go. Without a name, any other that has room is chosen. */
  async destinationFor(record: InstanceRecord, name: string): Promise<string> {
    const { nodeId, backups } = this.needs;
    checkMovable(backups.uploader, record);
    const demand = this.demandOf(record, isUp(record.instance.state));
    const wanted = name.trim().toLowerCase();
    if (!wanted)
      return nodeIdOf((await this.place(demand, [nodeId])) ?? raise(noPlace(record.instance)));
    const named = (await this.nodes()).filter((it) =>
      [nodeIdOf(it), addressOf(it), it.hostname].some((own) => own.toLowerCase() === wanted),
    );
    const [member, other] = named.some((it) => !it.isLost)
      ? named.filter((it) => !it.isLost)
      : named;
    if (!member)
      throw invalid(`There is no node "${name.slice(0, 100)}". "barista nodes" lists them.`);
    if (other)
      throw invalid(`Several nodes have the host name ${wanted}. Give an id from "barista nodes".`);
    const obstacle = nodeIdOf(member) !== nodeId && obstacleOn(member, demand);
    if (obstacle)
      throw new BaristaError(
        ErrorReason.RESOURCES_EXHAUSTED,
        `The node ${name} cannot take the instance: ${obstacle}.`,
      );
    return nodeIdOf(member);
  }

  async self(): Promise<Member> {
    const { capacity, describe } = this.needs;
    return {
      ...(await describe()),
      isDrained: this.isEvacuating || capacity.isDrained || capacity.drains > 0,
    };
  }

  demandOf({ instance, pauseSnapshotId }: InstanceRecord, willRun: boolean): Demand {
    const pause = this.needs.journal.read.findSnapshot(pauseSnapshotId);
    const own = isUp(instance.state) ? this.needs.cpuClass : "";
    return {
      runtime: instance.runtime,
      cpuClass: hasMemory(pause) ? pause.snapshot.cpuClass : own,
      memMib: willRun ? instance.resources.memMib : 0n,
    };
  }
}

export function demandOfEntry({ instance, cpuClass }: Entry): Demand {
  return { runtime: instance.runtime, cpuClass, memMib: instance.resources?.memMib ?? 0n };
}

export function noPlace({ spec, runtime }: Instance): BaristaError {
  const message = `No other node can take ${spec?.instanceId}. It needs room, the ${runtime} runtime, and for its memory the same class of processor. "barista nodes" lists them.`;
  return new BaristaError(ErrorReason.RESOURCES_EXHAUSTED, message);
}

function raise(error: Error): never {
  throw error;
}
