// Keeps the bucket's heads in line with the journal.
import { create } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { Overtaken, partsOf, sortable } from "../bucket/bucket.js";
import type { Clock } from "../core/clock.js";
import { newId } from "../core/ids.js";
import { Turns } from "../core/turns.js";
import { type Backup, HeadSchema, HeadSummarySchema } from "../gen/barista/journal/v1/bucket_pb.js";
import {
  InstanceState,
  SnapshotKind,
  SnapshotSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Standbys } from "../instances/standbys.js";
import type { Engine } from "../instances/verb.js";
import { type InstanceRecord, idOf, isOffloaded, manifestOf } from "../journal/records.js";
import { isHelper } from "../upkeep/helpers.js";
import { contentsOf, latestIn, snapshotOf } from "./contents.js";
import { Sender } from "./sender.js";
import type { Stores } from "./stores.js";
import { subjectOfTemplate, TEMPLATE_PREFIX } from "./templates.js";

const MAX_TRIES = 3;

export interface UploaderNeeds extends Stores {
  engine: Engine;
  standbys: Standbys;
  clock: Clock;
}

/** An operation has come in the way, and its end is the time to try again. */
const BUSY = new Error("The instance is busy.");

export class Uploader {
  /** In a fleet, has etcd name the instance's new head. Its earlier heads are removed only after that. */
  announce = async (_id: string): Promise<void> => {};
  readonly #turns = new Turns();

  constructor(private readonly needs: UploaderNeeds) {}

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
    return summary ? summary.fingerprint !== fingerprint : !!restVersion || snapshots.length > 0;
  }

  /** Gives false if the instance is busy. `isOwn` says that the caller is the operation which has it. */
  instance(id: string, signal: AbortSignal, isOwn = false): Promise<boolean> {
    return this.#inTurn(id, () => this.#instance(id, signal, isOwn)).then(
      () => true,
      (error) => (error === BUSY ? false : Promise.reject(error)),
    );
  }

  /** Uploads the templates that are new, and removes the heads of those that are gone. */
  templates(signal: AbortSignal): Promise<void> {
    const { journal, bucket } = this.needs;
    return this.#inTurn(TEMPLATE_PREFIX, async () => {
      const stored = journal.read.heads.subjects().filter((it) => it.startsWith(TEMPLATE_PREFIX));
      const wanted = new Map(
        journal.read.templates().map((it) => [subjectOfTemplate(bucket.key, it), it]),
      );
      for (const [subject, template] of wanted) {
        const manifest =
          !stored.includes(subject) && journal.read.findSnapshot(template.snapshotId);
        if (!manifest || !this.needs.sandboxes.runtimeOf(manifest).capabilities.capsuleExport)
          continue;
        const generation = await bucket.generation(signal);
        const backup = await new Sender(this.needs, generation, []).snapshot(
          manifest,
          false,
          signal,
        );
        const [name, head] = [
          `heads/${subject}/${newId()}`,
          create(HeadSchema, { template, snapshots: [backup] }),
        ];
        await bucket.publish(name, head, generation, signal);
        await journal.commit((tx) =>
          tx.heads.put(subject, create(HeadSummarySchema, { name }), head),
        );
      }
      // A row that cannot be read is no template that is gone.
      if (journal.read.damagedRows.size > 0) return;
      for (const subject of stored.filter((it) => !wanted.has(it)))
        await this.#remove(subject, signal);
    });
  }

  async #instance(id: string, signal: AbortSignal, isOwn: boolean): Promise<void> {
    const { journal, bucket } = this.needs;
    const { read } = journal;
    if (!this.isDue(id)) return;
    if (!isOwn && read.openOperationOn(id)) throw BUSY;
    const record = read.findInstance(id);
    const contents = record && contentsOf(read, record);
    const isDestroyed = record?.instance.state === InstanceState.DESTROYED;
    if (!contents || (isDestroyed && contents.snapshots.length === 0)) {
      await this.announce(id);
      return this.#remove(id, signal);
    }

    const generation = await bucket.generation(signal);
    const summary = read.heads.summary(id);
    const isThere = summary && (await bucket.names(`heads/${id}/`, signal)).includes(summary.name);
    const base = (isThere && read.heads.find(id)) || create(HeadSchema);
    const sender = new Sender(this.needs, generation, [
      ...partsOf(base),
      ...(base.rest?.parts ?? []),
    ]);
    const head = create(HeadSchema, { record: contents.record, isAtRest: !!contents.restVersion });
    const isKept =
      record.isOffloaded ||
      !head.isAtRest ||
      (isThere && summary.restVersion === contents.restVersion);
    if (!isDestroyed)
      head.rest = isKept ? base.rest : await this.#rest(record, sender, signal, isOwn);
    if (record.isOffloaded && !isDestroyed && !head.rest) throw lost("instance", id);
    for (const manifest of contents.snapshots) {
      const { snapshotId } = manifest.snapshot;
      const kept = base.snapshots.find((it) => snapshotOf(it)?.snapshotId === snapshotId);
      if (!kept && isOffloaded(manifest)) throw lost("snapshot", snapshotId);
      head.snapshots.push(kept ?? (await sender.snapshot(manifest, true, signal)));
    }
    if (!latestIn(head)) return this.announce(id).then(() => this.#remove(id, signal));

    const count = Number(summary?.name.split("-")[1] ?? 0) + 1;
    const name = `heads/${id}/${sortable(record.instance.executionEpoch)}-${sortable(count)}-${newId()}`;
    await bucket.publish(name, head, generation, signal);
    const next = create(HeadSummarySchema, {
      name,
      fingerprint: contents.fingerprint,
      restVersion: contents.restVersion,
      snapshotIds: contents.snapshots.map(({ snapshot }) => snapshot.snapshotId),
      takenAt: snapshotOf(latestIn(head))?.createdAt,
    });
    const isStillOurs = await journal.commit((tx) => {
      const now = tx.read.findInstance(id);
      if (now?.hasLeft || now?.instance.executionEpoch !== record.instance.executionEpoch)
        return false;
      tx.heads.put(id, next, head);
      return true;
    });
    if (!isStillOurs) return bucket.objects.delete(name, signal);
    await this.announce(id);
    await bucket.removeHeads(id, name, signal);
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
    const versionOf = (it: InstanceRecord) => contentsOf(journal.read, it).restVersion;
    if (versionOf(journal.read.instance(id)) !== versionOf(record)) throw BUSY;
    let backup: Backup | undefined;
    await engine.unlessBusy(id, async (interrupted) => {
      backup = await send(AbortSignal.any([signal, interrupted])).catch((error) =>
        interrupted.aborted ? undefined : Promise.reject(error),
      );
    });
    if (!backup) throw BUSY;
    return backup;
  }

  async #remove(subject: string, signal: AbortSignal): Promise<void> {
    const { bucket, journal } = this.needs;
    await bucket.generation(signal);
    await bucket.removeHeads(subject, undefined, signal);
    await journal.commit((tx) => tx.heads.delete(subject));
    await journal.eraseDeleted();
  }

  #inTurn(subject: string, work: () => Promise<void>): Promise<void> {
    return this.#turns.take(subject, async () => {
      for (let tries = 1; ; tries++) {
        try {
          return await work();
        } catch (error) {
          if (!(error instanceof Overtaken) || tries === MAX_TRIES) throw error;
        }
      }
    });
  }
}

function lost(what: string, id: string): Error {
  return new Error(
    `The ${what} ${id} is only in the bucket, and the bucket no longer has this node's head of it.`,
  );
}
