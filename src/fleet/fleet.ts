// All that a node does as one of several.
import { create } from "@bufbuild/protobuf";
import pLimit from "p-limit";
import { newVolumesOf } from "../backups/adoption.js";
import type { Backups } from "../backups/backups.js";
import { latestIn } from "../backups/contents.js";
import { type Background, SECOND_MS } from "../core/background.js";
import { BaristaError, invalid, messageOf } from "../core/errors.js";
import {
  ALL_STATES,
  EXISTING_STATES,
  hasEnded,
  heldError,
  isUp,
  RESTING_STATES,
} from "../core/states.js";
import { fromConnectError } from "../core/wire-errors.js";
import { WorkQueue } from "../core/work-queue.js";
import { endOf } from "../engine/progress.js";
import { HeadSchema } from "../gen/barista/journal/v1/bucket_pb.js";
import {
  ErrorReason,
  type Instance,
  InstanceState,
  type Member,
  type Operation,
  OperationSchema,
  OperationState,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Capacity } from "../instances/admission/capacity.js";
import type { Custody } from "../instances/custody.js";
import { hasMemory } from "../instances/snapshot-catalog.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import { type Scope, WHOLE_NODE } from "../journal/rows.js";
import { isHelper } from "../upkeep/helpers.js";
import type { Etcd } from "./etcd.js";
import { Holdings, type HoldingsNeeds } from "./holdings.js";
import { checkMovable, type LeavingNeeds, leavingVerbs } from "./leaving.js";
import { addressOf, type Members, nodeIdOf } from "./members.js";
import { headersFor, type Peer, type Peers, Unreachable } from "./peers.js";
import { choose, type Demand, obstacleOn } from "./placement.js";
import type { Placements } from "./placements.js";
import { type Entry, noticeKey } from "./registry.js";
import { ROWS_VERSION, type RowSync } from "./row-sync.js";

const MOVES_AT_ONCE = 4;
const RETRY_MS = 250;
const PEER_TIMEOUT_MS = 3000;
const LACK_OF_ROOM = [ErrorReason.RESOURCES_EXHAUSTED, ErrorReason.NODE_DRAINING];

export interface FleetNeeds
  extends Omit<HoldingsNeeds, "relinquish">,
    Omit<LeavingNeeds, "uploader" | "publish" | "resumeElsewhere"> {
  etcd: Etcd;
  members: Members;
  peers: Peers;
  placements: Placements;
  rowSync: RowSync;
  backups: Backups;
  custody: Custody;
  capacity: Capacity;
  clock: Background["clock"];
  cpuClass: string;
  lostAfterSeconds: number;
  /** This node, as it is now. */
  describe(): Promise<Member>;
}

export class Fleet {
  readonly holdings: Holdings;
  readonly verbs: ReturnType<typeof leavingVerbs>;
  #isEvacuating = false;

  constructor(readonly needs: FleetNeeds) {
    const { backups, custody } = needs;
    const publish = (id: string) => this.holdings.publish(id);
    const resumeElsewhere = this.#resumeElsewhere.bind(this);
    this.verbs = leavingVerbs({ ...needs, uploader: backups.uploader, publish, resumeElsewhere });
    this.holdings = new Holdings({ ...needs, relinquish: this.verbs.relinquish });
    custody.nodeId = needs.nodeId;
    custody.confirm = (record) => this.holdings.confirm(record);
    backups.uploader.announce = publish;
  }

  /** Resolves once the node has ended the sandboxes that others have taken, or has found etcd unreachable. */
  async start(background: Background): Promise<void> {
    const { nodeId, journal, etcd, members, rowSync, lostAfterSeconds } = this.needs;
    const { signal, log } = background;
    const queue = new WorkQueue(background, {
      atOnce: 8,
      delayMs: 0,
      work: (id) => this.holdings.settle(id, signal),
      onFirstFailure: (instanceId, error) =>
        log.warn({ instanceId, error: messageOf(error) }, "etcd is behind"),
    });
    journal.on("instance", (record) => queue.add(idOf(record)));
    journal.on("operation", (it) => hasEnded(it) && it.instanceId && queue.add(it.instanceId));
    // An entry that could not name its new head is tried again.
    this.needs.backups.uploader.announce = async (id) => {
      queue.add(id);
      // It throws for one that has left, whose heads are no longer this node's to remove.
      if (journal.read.findInstance(id)) await this.holdings.publish(id);
    };

    let mustReconcile = true;
    const beat = async () => {
      await members.announce(await this.#self());
      if (await members.renew(nodeId)) mustReconcile = true;
    };
    let seen: Record<"notice" | "rows", bigint | undefined> = {
      notice: undefined,
      rows: undefined,
    };
    let lastSyncMs = 0;
    const follow = async () => {
      const [notice, rows] = (await etcd.get([noticeKey(nodeId), ROWS_VERSION])).map(
        (it) => it?.revision,
      );
      if (mustReconcile || notice !== seen.notice) {
        mustReconcile = false;
        const ids = await this.holdings.doubtful().catch((error) => {
          mustReconcile = true;
          throw error;
        });
        for (const id of ids) queue.add(id);
        seen = { ...seen, notice };
      }
      // A change here that could not be sent at once has no other occasion.
      if (rows !== seen.rows || background.clock.now() - lastSyncMs > 10 * SECOND_MS) {
        await rowSync.sync(signal);
        [seen, lastSyncMs] = [{ ...seen, rows }, background.clock.now()];
      }
    };

    await beat().catch(() => {});
    const running = journal.read.instances([InstanceState.RUNNING]).map(idOf);
    if (etcd.isReachable)
      await Promise.allSettled(running.map((id) => this.holdings.settle(id, signal)));
    const gapMs = Math.min(2 * SECOND_MS, (lostAfterSeconds * SECOND_MS) / 4);
    void background.repeat("etcd", gapMs, beat);
    void background.repeat("the fleet's changes", gapMs, follow);
    void background.repeat("alarms of lost nodes", 2 * gapMs, () => this.#takeOverdue(signal));
    // This also forgets the destroyed instances that the journal has pruned.
    void background.repeat("reconciling", 3600 * SECOND_MS, async () => {
      mustReconcile = true;
    });
    for (const record of journal.read.scanInstances(ALL_STATES))
      if (!record.hasLeft) queue.add(idOf(record));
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
      if (!isFree || instance.spec.mounts.length > 0) throw heldError(instance);
      const demand = demandOf(known.entry);
      const heir = (await this.place(demand)) ?? (await this.place({ ...demand, memMib: 0n }));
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
      try {
        return await work();
      } catch (error) {
        if (!(error instanceof Unreachable) || clock.now() > endMs) throw error;
      }
    }
  }

  /** This node if it has room, and otherwise another. */
  async place(demand: Demand, without: string[] = []): Promise<Member | undefined> {
    const { nodeId } = this.needs;
    const self = await this.#self();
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
    const self = await this.#self();
    return (await this.needs.members.all()).map((it) =>
      nodeIdOf(it) === nodeIdOf(self) ? self : it,
    );
  }

  /** The id of the node to which the instance may go. Without a name, any other that has room is chosen. */
  async destinationFor(record: InstanceRecord, name: string): Promise<string> {
    const { nodeId, backups } = this.needs;
    checkMovable(backups.uploader, record);
    const demand = this.#demandOf(record, isUp(record.instance.state));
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

  /** Whether a request that has failed here should follow the instance, which this moves if it lacks room to wake. */
  async hasLeftAfter(id: string, failure: unknown, signal: AbortSignal): Promise<boolean> {
    const { nodeId, engine, journal, backups } = this.needs;
    const { reason } = BaristaError.from(failure);
    const record = this.holdings.find(id);
    if (record && LACK_OF_ROOM.includes(reason) && RESTING_STATES.includes(record.instance.state)) {
      const demand = this.#demandOf(record, true);
      const isMovable = backups.uploader.takes(record) && record.instance.spec.mounts.length === 0;
      // A project's quota is no reason to move.
      const node =
        isMovable && obstacleOn(await this.#self(), demand) && (await this.place(demand, [nodeId]));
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
    const { nodeId, registry, members, peers, bucket, journal } = this.needs;
    for (;;) {
      const known = await registry.find(scope, idOrName);
      if (!known || known.entry.instance.nodeId === nodeId) return;
      const { instance, head } = known.entry;
      const { instanceId } = instance.spec;
      const owner = await members.get(instance.nodeId);
      if (owner && !owner.isLost) return;
      if (!head && purpose === "recover")
        throw invalid(
          `The bucket has nothing of ${instanceId}, which never paused and had no backup. Bring its node back, or destroy it.`,
        );
      const obstacle =
        purpose === "recover" &&
        obstacleOn(
          { ...(await this.#self()), isDrained: false },
          { ...demandOf(known.entry), memMib: 0n },
        );
      if (obstacle)
        throw invalid(`This node cannot take the instance: ${obstacle}. Ask another node.`);
      // Once the instance is this node's, no other would take it.
      const found = head && (await bucket.message(HeadSchema, head, signal));
      const backup = found && latestIn(found);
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

  /** Moves away every instance that can go, those that run first. Meanwhile no other comes here. */
  async evacuate<T>(then: () => Promise<T[]>): Promise<(Operation | T)[]> {
    const { journal, engine, members } = this.needs;
    const moveOne = async (instanceId: string): Promise<Operation | []> => {
      const record = this.holdings.find(instanceId);
      if (!record || record.instance.state === InstanceState.DESTROYED) return [];
      try {
        const node = await this.destinationFor(record, "");
        return await endOf(
          journal,
          (await engine.submit(this.verbs.move, { instanceId, node })).opId,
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
    this.#isEvacuating = true;
    try {
      await members.announce(await this.#self());
      const records = [...journal.read.scanInstances(EXISTING_STATES)].filter(
        (it) => !isHelper(it),
      );
      records.sort((a, b) => Number(isUp(b.instance.state)) - Number(isUp(a.instance.state)));
      const inTurn = pLimit(MOVES_AT_ONCE);
      const moves = await Promise.all(records.map((it) => inTurn(moveOne, idOf(it))));
      return [...moves.flat(), ...(await then())];
    } finally {
      this.#isEvacuating = false;
    }
  }

  /** Sends this node's changes of keys, secrets, quotas and templates, and has the others take them. */
  async share(signal: AbortSignal): Promise<void> {
    const { rowSync, peers } = this.needs;
    await rowSync.sync(signal);
    const options = { headers: headersFor(), timeoutMs: PEER_TIMEOUT_MS };
    // One that does not answer finds the change in etcd by itself.
    await Promise.allSettled(
      (await this.others()).map((it) => peers.to(it).fleet.refresh({}, options)),
    );
  }

  /** Lets every node see what an operation has done, before its client does. etcd catches up after a failure. */
  async afterOperation(
    { kind, instanceId, partIds }: Operation,
    signal: AbortSignal,
  ): Promise<void> {
    const { journal, etcd, backups } = this.needs;
    // Until etcd has heard of it, another node could bring the instance back.
    if (kind === "destroy") return this.holdings.settle(instanceId, signal);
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
      await backups.uploader
        .templates(signal)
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

  async #self(): Promise<Member> {
    const { capacity, describe } = this.needs;
    return {
      ...(await describe()),
      isDrained: this.#isEvacuating || capacity.isDrained || capacity.drains > 0,
    };
  }

  #demandOf({ instance, pauseSnapshotId }: InstanceRecord, willRun: boolean): Demand {
    const pause = this.needs.journal.read.findSnapshot(pauseSnapshotId);
    const own = isUp(instance.state) ? this.needs.cpuClass : "";
    return {
      runtime: instance.runtime,
      cpuClass: hasMemory(pause) ? pause.snapshot.cpuClass : own,
      memMib: willRun ? instance.resources.memMib : 0n,
    };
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

  /** No request need come for an alarm or a deadline, so somebody has to look. */
  async #takeOverdue(signal: AbortSignal): Promise<void> {
    for (const id of await this.needs.registry.overdue(this.needs.clock.now()))
      await this.locate(WHOLE_NODE, id, signal).catch(() => {});
  }
}

function demandOf({ instance, cpuClass }: Entry): Demand {
  return { runtime: instance.runtime, cpuClass, memMib: instance.resources?.memMib ?? 0n };
}

function noPlace({ spec, runtime }: Instance): BaristaError {
  const message = `No other node can take ${spec?.instanceId}. It needs room, the ${runtime} runtime, and for its memory the same class of processor. "barista nodes" lists them.`;
  return new BaristaError(ErrorReason.RESOURCES_EXHAUSTED, message);
}

function raise(error: Error): never {
  throw error;
}
