// Keeps the instances in this node's journal and its entries in etcd in line with each other.
import { create } from "@bufbuild/protobuf";
import type { Backups } from "../backups/backups.js";
import { isCurrent } from "../backups/contents.js";
import type { Bucket } from "../bucket/bucket.js";
import { BaristaError } from "../core/errors.js";
import { ALL_STATES, HOLDING_STATES } from "../core/states.js";
import { Turns } from "../core/turns.js";
import { endOf } from "../engine/progress.js";
import { OwnershipSchema } from "../gen/barista/fleet/v1/fleet_pb.js";
import { HeadSchema } from "../gen/barista/journal/v1/bucket_pb.js";
import { InstanceRecordSchema } from "../gen/barista/journal/v1/journal_pb.js";
import {
  ErrorDetailSchema,
  ErrorReason,
  EventType,
  type GetInstanceRequestSchema,
  type Instance,
  InstanceState,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { hasMemory } from "../instances/snapshot-catalog.js";
import type { Engine, Verb } from "../instances/verb.js";
import type { Journal } from "../journal/journal.js";
import {
  asInstanceRecord,
  type InstanceRecord,
  idOf,
  type OperationRecord,
} from "../journal/records.js";
import { isHelper } from "../upkeep/helpers.js";
import { type Entry, type Known, NameTaken, type Registry, revoked } from "./registry.js";

/** The operations that make an instance, or run its memory or its disk. */
const CLAIMING = ["create", "fork", "import_capsule", "start", "resume"];
export const LEAVING = ["hand_over", "relinquish"];

export interface HoldingsNeeds {
  nodeId: string;
  journal: Journal;
  engine: Engine;
  registry: Registry;
  bucket: Bucket;
  backups: Backups;
  relinquish: Verb<typeof GetInstanceRequestSchema>;
  /** The instance as clients see it. */
  present(record: InstanceRecord): Instance;
}

export class Holdings {
  readonly #turns = new Turns();

  constructor(private readonly needs: HoldingsNeeds) {}

  /** The instance, if this node has it. */
  find(idOrName: string, read = this.needs.journal.read): InstanceRecord | undefined {
    const record = read.findInstance(idOrName);
    return record?.hasLeft ? undefined : record;
  }

  /** Comes before an operation's first step. */
  async confirm({ operation: { kind, instanceId } }: OperationRecord): Promise<void> {
    if (CLAIMING.includes(kind) && instanceId) await this.check(instanceId, true);
  }

  /** Like `publish`, and for a helper too, which has no entry and must not have another instance's id. */
  async check(id: string, always = false): Promise<void> {
    const { journal, registry } = this.needs;
    if (!isHelper(journal.read.instance(id))) return this.publish(id, always);
    if (await registry.read(id)) throw revoked(id);
  }

  /** Writes the instance's entry. It throws EPOCH_REVOKED if another node has taken the instance. */
  async publish(id: string, always = false): Promise<void> {
    const { registry, journal } = this.needs;
    try {
      await registry.publish(id, () => this.#describe(id), always);
    } catch (error) {
      if (!(error instanceof NameTaken)) throw error;
      // Two nodes have given it out at one moment, and the other was first.
      await journal.commit((tx) => {
        const { policy } = tx.edit(id).instance;
        if (policy) policy.name = "";
        tx.emit({
          type: EventType.DEGRADATION,
          instanceId: id,
          message: `it has lost its name: ${error.message}`,
        });
      });
      throw error;
    }
  }

  /** Publishes the instance, gives it up or takes it in, whichever etcd calls for. */
  settle(id: string, signal: AbortSignal): Promise<void> {
    const { registry, nodeId } = this.needs;
    return this.#turns.take(id, async () => {
      if (this.find(id)) {
        try {
          return await this.check(id);
        } catch (error) {
          if (BaristaError.from(error).reason !== ErrorReason.EPOCH_REVOKED) throw error;
          await this.giveUp(id, signal);
        }
      }
      const known = await registry.read(id);
      if (known?.entry.instance.nodeId === nodeId) await this.#takeIn(known, signal);
    });
  }

  /** Ends this node's copy of an instance that another has. */
  async giveUp(id: string, signal: AbortSignal): Promise<void> {
    const { engine, relinquish, journal, registry, bucket } = this.needs;
    await this.untilNotLeaving(id, signal);
    if (!this.find(id)) return;
    const summary = journal.read.heads.summary(id);
    await engine.untilDone(await engine.submit(relinquish, { instanceId: id }));
    // Nobody else would remove a head that was sent after the instance had been taken.
    if (summary?.announced && (await registry.read(id))?.entry.head !== summary.name)
      await bucket.objects.delete(summary.name, signal);
  }

  async untilNotLeaving(id: string, signal: AbortSignal): Promise<void> {
    const { journal } = this.needs;
    const open = journal.read.openOperationOn(id)?.operation;
    if (open && LEAVING.includes(open.kind)) await endOf(journal, open.opId, signal);
  }

  /** The instances on which the journal and etcd disagree, and those whose sandboxes would do harm if they did. */
  async doubtful(): Promise<string[]> {
    const { registry, nodeId, journal } = this.needs;
    const owned = new Set(await registry.ownedBy(nodeId));
    const ids = [];
    for (const record of journal.read.scanInstances(ALL_STATES)) {
      if (record.hasLeft || isHelper(record)) continue;
      if (!owned.delete(idOf(record)) || HOLDING_STATES.includes(record.instance.state))
        ids.push(idOf(record));
    }
    return [...ids, ...owned];
  }

  #describe(id: string): Entry | undefined {
    const { journal, present } = this.needs;
    const { read } = journal;
    const record = this.find(id);
    if (!record) return undefined;
    const pause = read.findSnapshot(record.pauseSnapshotId);
    return create(OwnershipSchema, {
      // What changes with every request would be a write each time.
      instance: {
        ...present(record),
        ttlDeadline: undefined,
        standbyUntil: undefined,
        leases: [],
        updatedAt: undefined,
      },
      head: read.heads.summary(id)?.name,
      isFree: !read.openOperationOn(id) && !record.instance.held && isCurrent(read, record),
      cpuClass: hasMemory(pause) ? pause.snapshot.cpuClass : "",
    }) as Entry;
  }

  async #takeIn(known: Known, signal: AbortSignal): Promise<void> {
    const { registry, bucket, backups, journal, engine } = this.needs;
    const { instance, head: name, isFree } = known.entry;
    const id = instance.spec.instanceId;
    if (instance.state === InstanceState.DESTROYED) return registry.remove(known);
    await engine.idle(id);
    if (name) {
      const head = await bucket.message(HeadSchema, name, signal);
      // An entry that is this node's and not free was left by a journal that has been lost since.
      if (head)
        return backups.adopt(
          { name, head },
          { epoch: instance.executionEpoch, held: !isFree },
          signal,
        );
      await bucket.generation(signal);
    }
    const failure = create(ErrorDetailSchema, {
      message: "It was lost with its node, and the bucket has nothing of it.",
    });
    const { spec, policy, resources, runtime, project, createdAt, lineage, executionEpoch } =
      instance;
    const remains = {
      spec,
      policy,
      resources,
      runtime,
      project,
      createdAt,
      lineage,
      executionEpoch,
      failure,
      state: InstanceState.FAILED,
    };
    await journal.commit((tx) =>
      tx.addInstance(asInstanceRecord(create(InstanceRecordSchema, { instance: remains }))),
    );
  }
}
