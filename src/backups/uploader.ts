// Keeps the heads of the node's instances in line with the journal.
import { clone, create } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { againIfOvertaken, FLEET, partsOf, sortable } from "../bucket/bucket.js";
import type { Clock } from "../core/clock.js";
import { newId } from "../core/ids.js";
import { Turns } from "../core/turns.js";
import {
  type Backup,
  BackupSchema,
  type Head,
  HeadSchema,
  type HeadSummary,
  HeadSummarySchema,
} from "../gen/barista/journal/v1/bucket_pb.js";
import {
  CapsuleObjectType,
  EventType,
  InstanceState,
  SnapshotKind,
  SnapshotOrigin,
  SnapshotSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Standbys } from "../instances/standbys.js";
import type { Engine } from "../instances/verb.js";
import { type InstanceRecord, idOf, isOffloaded, manifestOf } from "../journal/records.js";
import { isHelper } from "../upkeep/helpers.js";
import { type Contents, contentsOf, latestIn, snapshotIdIn, snapshotOf } from "./contents.js";
import { BUSY, type DamagedSnapshots } from "./damaged.js";
import type { Remains } from "./remains.js";
import { Sender } from "./sender.js";
import { removeHeads, type Stores } from "./stores.js";

export interface UploaderNeeds extends Stores {
  engine: Engine;
  standbys: Standbys;
  clock: Clock;
}

interface Job {
  record: InstanceRecord;
  contents: Contents;
  /** The summary of the node's last head, if the bucket still has that. */
  last: HeadSummary | undefined;
  /** What the bucket has of the instance. */
  stored: Head;
  generation: string;
  isOwn: boolean;
}

export class Uploader {
  /** In a fleet, has etcd name the instance's new head. Its earlier heads are removed only after that. */
  announce = async (_id: string): Promise<void> => {};
  readonly #turns = new Turns();

  constructor(
    private readonly needs: UploaderNeeds,
    private readonly damaged: DamagedSnapshots,
    private readonly remains: Remains,
  ) {}

  takes(record: InstanceRecord): boolean {
    const runtime = this.needs.sandboxes.runtimes.find(
      ({ name }) => name === record.instance.runtime,
    );
    return !!runtime?.capabilities.capsuleExport && !record.hasLeft && !isHelper(record);
  }

  isDue(id: string): boolean {
    const { read } = this.needs.journal;
    const [record, summary] = [read.findInstance(id), read.heads.summary(id)];
    if (!record) return !!summary;
    if (!this.takes(record)) return false;
    const { fingerprint, restVersion, snapshots } = contentsOf(read, record);
    if (summary) return summary.fingerprint !== fingerprint || !!summary.announced;
    return !!restVersion || snapshots.some((it) => !this.damaged.has(it.snapshot.snapshotId));
  }

  /** Gives false if the instance is busy. `isOwn` says that the caller is the operation which has it. */
  instance(id: string, signal: AbortSignal, isOwn = false): Promise<boolean> {
    return this.#turns
      .take(id, () => againIfOvertaken(() => this.#instance(id, signal, isOwn)))
      .then(
        () => true,
        (error) => (error === BUSY ? false : Promise.reject(error)),
      );
  }

  /** Takes back what has been called safe, and has the next upload send all of the instance again. */
  noteLoss(id: string, object: string): Promise<void> {
    const message = `the bucket has lost or damaged its object ${object}, so it is uploaded again`;
    return this.#turns.take(id, () =>
      this.needs.journal.commit((tx) => {
        const [summary, head] = [tx.read.heads.summary(id), tx.read.heads.find(id)];
        if (!summary || !head) return;
        tx.heads.put(id, create(HeadSummarySchema, { name: summary.name, isBroken: true }), head);
        tx.emit({ type: EventType.DEGRADATION, instanceId: id, message });
      }),
    );
  }

  /** Gives false if the bucket has lost the instance's head, which then no longer counts as safe. */
  async checkHead(id: string, signal: AbortSignal): Promise<boolean> {
    const { journal, bucket } = this.needs;
    const isThere = await this.#turns.take(id, async () => {
      const { name, fingerprint } = journal.read.heads.summary(id) ?? {};
      // Without a fingerprint, the head is about to be replaced anyway.
      if (!name || !fingerprint) return true;
      if ((await bucket.names(`heads/${id}/`, signal)).includes(name)) return true;
      await journal.commit((tx) => {
        const head = tx.read.heads.find(id);
        if (!head) return;
        tx.heads.put(id, create(HeadSummarySchema, { name }), head);
        const message = "the bucket has lost its backup, so it is uploaded again";
        tx.emit({ type: EventType.DEGRADATION, instanceId: id, message });
      });
      return false;
    });
    if (!isThere) await this.announce(id).catch(() => {});
    return isThere;
  }

  async #instance(id: string, signal: AbortSignal, isOwn: boolean): Promise<void> {
    const { journal, bucket } = this.needs;
    const { read } = journal;
    if (!this.isDue(id)) return;
    const [record, summary] = [read.findInstance(id), read.heads.summary(id)];
    if (!record) return this.#removeInstance(id, numbersIn(summary?.name).epoch, signal);
    const contents = contentsOf(read, record);
    if (summary?.fingerprint === contents.fingerprint)
      return this.#settle(id, summary.name, signal);
    if (!isOwn && read.openOperationOn(id)) throw BUSY;

    const generation = await bucket.generation(signal);
    const names = await bucket.names(`heads/${id}/`, signal);
    const last = summary && names.includes(summary.name) ? summary : undefined;
    // A head that a later one has replaced is not lost, and must not come back.
    const isLost = summary && !last && names.every((it) => it < summary.name);
    const stored =
      (isLost ? await this.remains.ofInstance(record, signal) : last && read.heads.find(id)) ??
      create(HeadSchema);
    const head = await this.#headOf({ record, contents, last, stored, generation, isOwn }, signal);
    const epoch = record.instance.executionEpoch;
    if (!latestIn(head)) return this.#removeInstance(id, epoch, signal);

    // The journal may know less than the bucket, as when it has been restored. A lost head may be put back.
    const count = Math.max(...[names.at(-1), summary?.name].map((it) => numbersIn(it).count)) + 1;
    const name = `heads/${id}/${sortable(epoch)}-${sortable(count)}-${newId()}`;
    // A repair that is cut short would otherwise take its own head for a later one.
    if (isLost) await this.#note(record, create(HeadSummarySchema, { name }), head);
    await bucket.publish(name, head, generation, signal);
    const next = create(HeadSummarySchema, {
      name,
      fingerprint: contents.fingerprint,
      restVersion: contents.restVersion,
      volumeVersion: contents.volumeVersion,
      snapshotIds: head.snapshots.map(snapshotIdIn),
      takenAt: snapshotOf(latestIn(head))?.createdAt,
      announced: bucket.owner === FLEET ? (last?.announced ?? last ?? {}) : undefined,
    });
    const isStillOurs = await this.#note(record, next, head);
    return isStillOurs ? this.#settle(id, name, signal) : bucket.objects.delete(name, signal);
  }

  /** Puts the head in the journal, and gives false instead if the instance has left meanwhile. */
  #note(record: InstanceRecord, summary: HeadSummary, head: Head): Promise<boolean> {
    return this.needs.journal.commit((tx) => {
      const now = tx.read.findInstance(idOf(record));
      if (now?.hasLeft || now?.instance.executionEpoch !== record.instance.executionEpoch)
        return false;
      tx.heads.put(idOf(record), summary, head);
      return true;
    });
  }

  /** Sends all that the instance's next head names, and gives that. */
  async #headOf(
    { record, contents, last, stored, generation, isOwn }: Job,
    signal: AbortSignal,
  ): Promise<Head> {
    const { journal, clock } = this.needs;
    const { read } = journal;
    const id = idOf(record);
    const base = last && !last.isBroken ? stored : create(HeadSchema);
    const known = [...partsOf(base), ...(base.rest?.parts ?? [])];
    const sender = new Sender(this.needs, generation, known, !last?.isBroken);
    const head = create(HeadSchema, { record: contents.record, isAtRest: !!contents.restVersion });

    if (record.isOffloaded) {
      if (!stored.rest) throw lost("instance", id);
      head.rest = record.pauseSnapshotId ? stored.rest : withoutMemory(stored.rest);
    } else if (head.isAtRest && last?.restVersion !== contents.restVersion) {
      head.rest = await this.#rest(record, sender, signal, isOwn);
    } else if (record.instance.state !== InstanceState.DESTROYED) head.rest = base.rest;

    const isKept = record.isOffloaded || head.rest === base.rest;
    if (head.rest && head.isAtRest && isKept && last?.volumeVersion !== contents.volumeVersion) {
      const own = head.rest.parts.filter(({ type }) => type !== CapsuleObjectType.VOLUME);
      const volumesTakenAt = timestampFromMs(clock.now());
      const parts = [...own, ...(await sender.volumes(record, signal))];
      this.#checkHasRested(record);
      head.rest = { ...head.rest, parts, volumesTakenAt };
    }

    for (const manifest of contents.snapshots) {
      const { snapshotId } = manifest.snapshot;
      const { snapshots } = isOffloaded(manifest) ? stored : base;
      const kept = snapshots.find((it) => snapshotIdIn(it) === snapshotId);
      if (!kept && isOffloaded(manifest)) throw lost("snapshot", snapshotId);
      const backup =
        kept ??
        (await this.damaged.unlessDamaged(manifest, id, () =>
          sender.snapshot(manifest, true, signal),
        ));
      if (backup) head.snapshots.push(backup);
    }
    // A checkpoint has pruned the one before it, which is all that there is if it turns out damaged.
    const isBackup = (it?: { origin: SnapshotOrigin }) => it?.origin === SnapshotOrigin.BACKUP;
    const wantsBackup = contents.snapshots.some(({ snapshot }) => isBackup(snapshot));
    if (wantsBackup && !head.snapshots.map(snapshotOf).some(isBackup))
      head.snapshots.push(...base.snapshots.filter((it) => isBackup(snapshotOf(it))));
    // A row that cannot be read is no snapshot that is gone.
    head.snapshots.push(...stored.snapshots.filter((it) => read.damagedRows.has(snapshotIdIn(it))));
    return head;
  }

  /** Any operation on the instance cuts this short, so that no wake waits for an upload. */
  async #rest(
    record: InstanceRecord,
    sender: Sender,
    signal: AbortSignal,
    isOwn: boolean,
  ): Promise<Backup> {
    const { journal, engine, standbys, sandboxes, clock } = this.needs;
    const id = idOf(record);
    const diskOnly = {
      instanceId: id,
      kind: SnapshotKind.DISK_ONLY,
      runtimeBundleRef: record.bundleRef,
    };
    const manifest =
      journal.read.findSnapshot(record.pauseSnapshotId) ??
      manifestOf(
        record,
        create(SnapshotSchema, { ...diskOnly, createdAt: timestampFromMs(clock.now()) }),
      );
    const send = async (stop: AbortSignal) => {
      // A node may have died while it tidied up or read the instance's files, and left the disk mounted.
      if (!standbys.of(id)) await sandboxes.end(sandboxes.runtimeOf(record), id, "release");
      return { ...(await sender.rest(manifest, stop)), inheritedToken: record.inheritedToken };
    };
    if (isOwn) return send(signal);

    await sender.common(manifest, signal);
    this.#checkHasRested(record);
    let backup: Backup | undefined;
    await engine.unlessBusy(id, async (interrupted) => {
      backup = await send(AbortSignal.any([signal, interrupted])).catch((error) =>
        interrupted.aborted ? undefined : Promise.reject(error),
      );
    });
    if (!backup) throw BUSY;
    return backup;
  }

  #checkHasRested(record: InstanceRecord): void {
    const { read } = this.needs.journal;
    const versionOf = (it: InstanceRecord) => contentsOf(read, it).restVersion;
    if (versionOf(read.instance(idOf(record))) !== versionOf(record)) throw BUSY;
  }

  /** Has etcd name the head, which only then counts as safe, and removes those before it. */
  async #settle(id: string, name: string, signal: AbortSignal): Promise<void> {
    const { journal, bucket } = this.needs;
    await this.announce(id);
    const wasAwaited = await journal.commit((tx) => {
      const summary = tx.read.heads.summary(id);
      const head = summary?.name === name && summary.announced && tx.read.heads.find(id);
      if (head) tx.heads.put(id, { ...summary, announced: undefined }, head);
      return !!head;
    });
    // The entry also has the backup's status, and the fleet tries that again by itself.
    if (wasAwaited) await this.announce(id).catch(() => {});
    await bucket.removeHeads(id, name, signal);
  }

  /** The heads of a later epoch are another node's. */
  async #removeInstance(id: string, epoch: bigint, signal: AbortSignal): Promise<void> {
    await this.announce(id);
    await removeHeads(this.needs, id, `heads/${id}/${sortable(epoch + 1n)}`, signal);
    // The entry must not go on naming a head. The fleet tries that again by itself.
    await this.announce(id).catch(() => {});
  }
}

/** The epoch and the count in the name of an instance's head. */
function numbersIn(name = ""): { epoch: bigint; count: number } {
  const [, epoch = "0", count = "0"] = /\/(\d+)-(\d+)-/.exec(name) ?? [];
  return { epoch: BigInt(epoch), count: Number(count) };
}

function withoutMemory(backup: Backup): Backup {
  const { MEMORY, BUNDLE } = CapsuleObjectType;
  const copy = clone(BackupSchema, backup);
  Object.assign(snapshotOf(copy) ?? {}, { kind: SnapshotKind.DISK_ONLY });
  return { ...copy, parts: copy.parts.filter(({ type }) => ![MEMORY, BUNDLE].includes(type)) };
}

function lost(what: string, id: string): Error {
  return new Error(
    `The ${what} ${id} is only in the bucket, which no longer has all of it. Put the bucket's content back, or remove the ${what}.`,
  );
}
