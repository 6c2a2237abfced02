import { newVolumesOf } from "../backups/adoption.js";
import { latestIn } from "../backups/contents.js";
import { type Background, SECOND_MS } from "../core/background.js";
import { BaristaError, invalid } from "../core/errors.js";
import { heldError, RESTING_STATES } from "../core/states.js";
import { fromConnectError } from "../core/wire-errors.js";
import { type Backup, HeadSchema } from "../gen/barista/journal/v1/bucket_pb.js";
import {
  ErrorReason,
  type Instance,
  InstanceState,
  type Operation,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Custody } from "../instances/custody.js";
import { idOf } from "../journal/records.js";
import { type Scope, WHOLE_NODE } from "../journal/rows.js";
import { type DestinationNeeds, Destinations, demandOfEntry, noPlace } from "./destinations.js";
import type { Etcd } from "./etcd.js";
import { Holdings, type HoldingsNeeds } from "./holdings.js";
import { type LeavingNeeds, leavingVerbs } from "./leaving.js";
import { nodeIdOf } from "./members.js";
import { headsElsewhere } from "./other-heads.js";
import { headersFor, type Peer, type Peers, Unreachable } from "./peers.js";
import { obstacleOn } from "./placement.js";
import type { Entry } from "./registry.js";
import type { RowSync } from "./row-sync.js";
import type { SentForks } from "./sent-forks.js";

const RETRY_MS = 250;
const PEER_TIMEOUT_MS = 3000;
const LACK_OF_ROOM = [ErrorReason.RESOURCES_EXHAUSTED, ErrorReason.NODE_DRAINING];

export interface FleetNeeds
  extends Omit<HoldingsNeeds, "relinquish">,
    DestinationNeeds,
    Omit<LeavingNeeds, "uploader" | "publish" | "resumeElsewhere"> {
  etcd: Etcd;
  peers: Peers;
  sentForks: SentForks;
  rowSync: RowSync;
  /** Makes up for a start at which the bucket could not say whether the node is out of date. */
  checkStart(): Promise<void>;
  custody: Custody;
  clock: Background["clock"];
  lostAfterSeconds: number;
}

export class Fleet {
  readonly holdings: Holdings;
  readonly verbs: ReturnType<typeof leavingVerbs>;
  readonly destinations: Destinations;

  constructor(readonly needs: FleetNeeds) {
    const { backups, custody } = needs;
    const publish = (id: string) => this.holdings.publish(id);
    const resumeElsewhere = this.#resumeElsewhere.bind(this);
    this.verbs = leavingVerbs({ ...needs, uploader: backups.uploader, publish, resumeElsewhere });
    this.holdings = new Holdings({ ...needs, relinquish: this.verbs.relinquish });
    this.destinations = new Destinations(needs);
    custody.nodeId = needs.nodeId;
    custody.confirm = (record) => this.holdings.confirm(record);
    backups.uploader.announce = publish;
    backups.collector.headsElsewhere = (found, signal) => headsElsewhere(needs, found, signal);
  }

  /**
   * The node that has the instance, or nothing if that is this one or there is no such instance. A free
   * instance of a lost node is given to another first.
   */
  async locate(scope: Scope, idOrName: string, signal: AbortSignal): Promise<Peer | undefined> {
    const { nodeId, journal, registry, members, peers } = this.needs;
    for (;;) {
      signal.throwIfAborted();
      const record = this.holdings.find(idOrName, journal.read.within(scope));
      if (record) {
        await this.holdings.untilNotLeaving(idOf(record), signal);
        if (this.holdings.find(idOf(record))) return undefined;
      }
      const known = await registry.find(scope, idOrName);
      if (!known) return undefined;
      const { instance, isFree } = known.entry;
      if (instance.nodeId === nodeId)
        return void (await this.holdings.settle(instance.spec.instanceId, signal));
      const owner = await members.get(instance.nodeId);
      if (owner && !owner.isLost) return peers.to(owner);
      if (instance.state === InstanceState.DESTROYED) return undefined;
      // A node that comes back deletes its copy of what was taken, and that may be the only one.
      if (
        !isFree ||
        instance.spec.mounts.length > 0 ||
        !(await this.#backupOf(known.entry, signal))
      )
        throw heldError(instance);
      const demand = demandOfEntry(known.entry);
      const heir =
        (await this.destinations.place(demand)) ??
        (await this.destinations.place({ ...demand, memMib: 0n }));
      if (!heir) throw noPlace(instance);
      await registry.transfer(known, nodeIdOf(heir), "its freedom");
    }
  }

  /** Does the work again while its peer cannot be dialled, until that is back or has been found lost. */
  async patiently<T>(signal: AbortSignal, work: () => Promise<T>): Promise<T> {
    const { clock, lostAfterSeconds } = this.needs;
    for (
      const endMs = clock.now() + (lostAfterSeconds + 3) * SECOND_MS;
      ;
      await clock.sleep(RETRY_MS, signal)
    ) {
      // A dial can take seconds, so only a try that begins after the deadline is sure to find the node lost.
      const isLast = clock.now() > endMs;
      try {
        return await work();
      } catch (error) {
        if (!(error instanceof Unreachable) || isLast) throw error;
      }
    }
  }

  /** Whether a request that has failed here should follow the instance, which this moves if it lacks room to wake. */
  async hasLeftAfter(id: string, failure: unknown, signal: AbortSignal): Promise<boolean> {
    const { nodeId, engine, journal, backups } = this.needs;
    const { reason } = BaristaError.from(failure);
    const record = this.holdings.find(id);
    if (record && LACK_OF_ROOM.includes(reason) && RESTING_STATES.includes(record.instance.state)) {
      const demand = this.destinations.demandOf(record, true);
      const isMovable = backups.uploader.takes(record) && record.instance.spec.mounts.length === 0;
      // A project's quota is no reason to move.
      const node =
        isMovable &&
        obstacleOn(await this.destinations.self(), demand) &&
        (await this.destinations.place(demand, [nodeId]));
      const request = node && { instanceId: id, node: nodeIdOf(node) };
      if (request)
        await engine
          .submit(this.verbs.move, request)
          .then((it) => engine.untilDone(it))
          .catch(() => {});
    }
    if (reason === ErrorReason.EPOCH_REVOKED) await this.holdings.settle(id, signal);
    await this.holdings.untilNotLeaving(id, signal);
    return !!journal.read.findInstance(id)?.hasLeft;
  }

  /** Takes a held instance onto this node. A destroy takes even one of which the bucket has nothing. */
  async recover(
    scope: Scope,
    idOrName: string,
    purpose: "recover" | "destroy",
    signal: AbortSignal,
  ): Promise<void> {
    const { nodeId, registry, members, peers, journal } = this.needs;
    for (;;) {
      const known = await registry.find(scope, idOrName);
      if (!known || known.entry.instance.nodeId === nodeId) return;
      const { instance } = known.entry;
      const { instanceId } = instance.spec;
      const owner = await members.get(instance.nodeId);
      if (owner && !owner.isLost) return;
      const backup = await this.#backupOf(known.entry, signal);
      if (!backup && purpose === "recover")
        throw invalid(
          `The bucket has nothing of ${instanceId}. Bring its node back, or destroy it.`,
        );
      const obstacle =
        purpose === "recover" &&
        obstacleOn(
          { ...(await this.destinations.self()), isDrained: false },
          { ...demandOfEntry(known.entry), memMib: 0n },
        );
      if (obstacle)
        throw invalid(`This node cannot take the instance: ${obstacle}. Ask another node.`);
      // Once the instance is this node's, no other would take it.
      if (backup) newVolumesOf(journal.read, backup);
      const by = purpose === "recover" ? "an operator" : "a destroy";
      if (!(await registry.transfer(known, nodeId, by))) continue;
      // It may have lost only etcd.
      const request = { instanceId, epoch: instance.executionEpoch + 1n };
      if (owner)
        await peers
          .to(owner)
          .fleet.revoke(request, { headers: headersFor(), timeoutMs: PEER_TIMEOUT_MS })
          .catch(() => {});
      return this.holdings.settle(instanceId, signal);
    }
  }

  /** Sends this node's changes of keys, secrets, quotas and templates, and has the others take them. */
  async share(signal: AbortSignal): Promise<void> {
    const { rowSync, peers } = this.needs;
    await rowSync.sync(signal);
    const options = { headers: headersFor(), timeoutMs: PEER_TIMEOUT_MS };
    // One that does not answer finds the change in etcd by itself.
    await Promise.allSettled(
      (await this.destinations.others()).map((it) => peers.to(it).fleet.refresh({}, options)),
    );
  }

  /** Lets every node see what an operation has done, before its client does. etcd catches up after a failure. */
  async afterOperation(
    { kind, instanceId, partIds }: Operation,
    signal: AbortSignal,
  ): Promise<void> {
    const { journal, etcd, backups } = this.needs;
    // Until etcd has heard of it, another node could bring the instance back.
    if (kind === "destroy" && this.holdings.find(instanceId))
      return this.holdings.check(instanceId);
    if (!etcd.isReachable) return;
    const ids = [
      instanceId,
      ...partIds.map((it) => journal.read.findOperation(it)?.operation.instanceId ?? ""),
    ];
    await Promise.allSettled(
      [...new Set(ids)]
        .filter((id) => id && this.holdings.find(id))
        .map((id) => this.holdings.settle(id, signal)),
    );
    if (kind.endsWith("_template"))
      await backups.templates
        .sync(signal)
        .then(() => this.share(signal))
        .catch(() => {});
  }

  /** The instance as its entry has it, for when its node cannot be asked. */
  async presentEntry({ instance, isFree }: Entry): Promise<Instance> {
    const isLost = (await this.needs.members.get(instance.nodeId))?.isLost ?? true;
    const isBound = !isFree || instance.spec.mounts.length > 0;
    return {
      ...instance,
      held: instance.held || (isLost && isBound && instance.state !== InstanceState.DESTROYED),
    };
  }

  async #backupOf({ head: name }: Entry, signal: AbortSignal): Promise<Backup | undefined> {
    const head = name && (await this.needs.bucket.message(HeadSchema, name, signal));
    return head ? latestIn(head) : undefined;
  }

  async #resumeElsewhere(id: string, idempotencyKey: string, signal: AbortSignal): Promise<string> {
    const api = await this.patiently(signal, async () =>
      (await this.locate(WHOLE_NODE, id, signal))?.api(),
    );
    // It has been moved back already.
    if (!api) return "";
    const options = { headers: headersFor(), signal };
    const target = { case: "instanceId", value: id } as const;
    const request = {
      target,
      idempotencyKey,
      requireMemory: true,
      fromAnyState: true,
      queueTimeoutMs: 300_000,
    };
    try {
      let resume = await api.resumeInstance(request, options);
      for await (resume of api.watchOperation({ opId: resume.opId }, options));
      if (resume.error) throw BaristaError.of(resume.error);
      return resume.degraded;
    } catch (error) {
      const { reason, message } = fromConnectError(error);
      throw new BaristaError(reason, `It has been moved, and was not resumed: ${message}`);
    }
  }
}
