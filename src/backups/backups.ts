// All that a node does with its bucket.
import { hash } from "node:crypto";
import { create, toBinary } from "@bufbuild/protobuf";
import { timestampMs } from "@bufbuild/protobuf/wkt";
import { sortable } from "../bucket/bucket.js";
import { type Background, SECOND_MS } from "../core/background.js";
import { BaristaError, messageOf } from "../core/errors.js";
import { isUlid, newId } from "../core/ids.js";
import {
  ALL_STATES,
  HOLDING_STATES,
  hasEnded,
  isUp,
  RESTING_STATES,
  wrongState,
} from "../core/states.js";
import { Turns } from "../core/turns.js";
import { WorkQueue } from "../core/work-queue.js";
import { endOf } from "../engine/progress.js";
import type { Trigger } from "../engine/verb.js";
import { HeadSchema } from "../gen/barista/journal/v1/bucket_pb.js";
import {
  BackupStatusSchema,
  ErrorReason,
  InstanceState,
  SnapshotOrigin,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { usersOf, volumesOf } from "../instances/admission/mounts.js";
import type { Custody } from "../instances/custody.js";
import type { Lifecycle } from "../instances/verbs/index.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import { adoptInstance, type FoundHead, newVolumesOf } from "./adoption.js";
import { Collector } from "./collector.js";
import { changingVolumesOf, isCurrent, latestIn } from "./contents.js";
import { DamagedSnapshots } from "./damaged.js";
import { Fetcher } from "./fetcher.js";
import { offloadVerb, readBack } from "./offload.js";
import { Remains } from "./remains.js";
import type { SharedRows } from "./shared-rows.js";
import { TemplateUploader } from "./template-uploader.js";
import { Uploader, type UploaderNeeds } from "./uploader.js";

export const PROJECTS = "projects";
const TEMPLATES = "templates";
export const SENT_ROWS = "bucket_rows";
const MINUTE_MS = 60 * SECOND_MS;
/** A pause that is over sooner is not worth its upload, which would also slow the wake. */
const UPLOAD_DELAY_MS = SECOND_MS;

export interface BackupSettings {
  /** How long an instance rests before its files leave the node's disk. 0 keeps them. */
  offloadAfterMs: number;
  /** How often a running instance is checkpointed for the bucket. 0 means never. */
  backupEveryMs: number;
}

export interface BackupNeeds extends UploaderNeeds, Lifecycle {
  custody: Custody;
  rows: SharedRows;
}

export class Backups {
  readonly uploader: Uploader;
  readonly templates: TemplateUploader;
  readonly fetcher: Fetcher;
  readonly offload;
  readonly collector: Collector;
  readonly #damaged: DamagedSnapshots;
  readonly #turns = new Turns();
  #queue: WorkQueue | undefined;
  /** When each running instance was last checkpointed, or first seen. */
  #checkpointedMs = new Map<string, number>();

  constructor(
    private readonly needs: BackupNeeds,
    private readonly settings: BackupSettings,
  ) {
    const { custody } = needs;
    const remains = new Remains(needs);
    this.#damaged = new DamagedSnapshots(needs.journal);
    this.uploader = new Uploader(needs, this.#damaged, remains);
    this.templates = new TemplateUploader(needs, this.#damaged, remains);
    this.collector = new Collector(needs, remains);
    this.fetcher = new Fetcher(needs);
    this.offload = offloadVerb(needs, this.fetcher);
    custody.fetchInstance = (id, signal) => this.fetcher.instance(id, signal);
    custody.fetchSnapshot = (id, signal) => this.fetcher.snapshot(id, signal);
    custody.collect = (signal) => this.collector.collect(signal);
    custody.backupOf = (record) => this.#statusOf(record);
  }

  start(background: Background): void {
    const { journal } = this.needs;
    const { signal, log } = background;
    const queue = new WorkQueue(background, {
      atOnce: 2,
      delayMs: UPLOAD_DELAY_MS,
      work: (subject) =>
        subject === TEMPLATES ? this.templates.sync(signal) : this.#upload(subject, signal),
      onFirstFailure(subject, error) {
        const [id, what] = subject === TEMPLATES ? ["", "a template is"] : [subject, "it is"];
        const message = `${what} not in the bucket yet, and the upload is tried again: ${messageOf(error)}`;
        journal.degrade(id, message).catch(() => log.warn(message));
      },
    });
    this.#queue = queue;
    journal.on("instance", (record) => {
      queue.add(idOf(record));
      const { project, state } = record.instance;
      for (const name of HOLDING_STATES.includes(state) ? [] : volumesOf(record, "written"))
        for (const user of usersOf(journal.read, { project, name })) queue.add(idOf(user));
    });
    journal.on("operation", (operation) => {
      if (hasEnded(operation) && operation.instanceId) queue.add(operation.instanceId);
      if (hasEnded(operation) && operation.kind.endsWith("_template")) queue.add(TEMPLATES);
    });
    const ids = [
      ...Array.from(journal.read.scanInstances(ALL_STATES), idOf),
      ...journal.read.heads.subjects().filter(isUlid),
    ];
    for (const id of new Set(ids))
      if (!journal.read.damagedRows.has(id) && this.uploader.isDue(id)) queue.add(id);
    queue.add(TEMPLATES);

    const { offloadAfterMs, backupEveryMs } = this.settings;
    const often = (name: string, everyMs: number, work: () => Promise<void>) =>
      everyMs > 0 && void background.repeat(name, Math.min(MINUTE_MS, everyMs / 2), work);
    often("upload of keys", 5 * SECOND_MS, () => this.#uploadRows(signal));
    void background.repeat("checks of the bucket", MINUTE_MS, () => this.#checkHeads(signal));
    often("offloading", offloadAfterMs, () => this.#offloadSleepers(signal));
    often("backups", backupEveryMs, () => this.#checkpointDue(signal));
    void background
      .sleep(60 * MINUTE_MS)
      .then(() =>
        background.repeat("collection of the bucket", 60 * MINUTE_MS, () =>
          this.collector.collectDaily(signal),
        ),
      );
  }

  /** For when another node's change has added a template or removed one. */
  noteTemplates(): void {
    this.#queue?.add(TEMPLATES);
  }

  /** Resolves once the bucket has the instance as it was at some moment after this call. */
  async backUp(id: string, signal: AbortSignal): Promise<void> {
    const { journal, clock } = this.needs;
    const record = journal.read.instance(id);
    if (!this.uploader.takes(record)) {
      const message = `The ${record.instance.runtime} runtime uploads nothing. Use one that has object_store_snapshots in "barista node info".`;
      throw new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
    }
    // The repair goes on even if this call is cut short.
    if (!(await this.uploader.checkHead(id, signal))) this.#queue?.add(id);
    await journal.commit((tx) => {
      for (const name of changingVolumesOf(tx.read, record))
        tx.projects.putVolumeVersion(record.instance.project, name, newId());
    });
    for (let hasCheckpoint = false; ; await clock.sleep(20, signal)) {
      const open = journal.read.openOperationOn(id);
      if (open) await endOf(journal, open.operation.opId, signal);
      const { instance } = journal.read.instance(id);
      if ([InstanceState.FAILED, InstanceState.DESTROYED].includes(instance.state))
        throw wrongState(instance, "back up", ErrorReason.INVALID_SPEC);
      if (isUp(instance.state) && !hasCheckpoint) {
        hasCheckpoint = await this.#checkpoint(id);
        continue;
      }
      const isSent = hasCheckpoint || RESTING_STATES.includes(instance.state);
      if (isSent && (await this.#upload(id, signal))) break;
    }
    const last = journal.read
      .snapshots(id)
      .findLast((it) => it.snapshot.origin === SnapshotOrigin.BACKUP);
    if (
      last &&
      isUp(journal.read.instance(id).instance.state) &&
      this.#damaged.has(last.snapshot.snapshotId)
    )
      throw new BaristaError(
        ErrorReason.SNAPSHOT_INVALIDATED,
        "The checkpoint for the backup is damaged, and the bucket keeps the one before. Check the node's disk, and try again.",
      );
  }

  /** Takes an instance from the bucket, with any volumes that it mounts. */
  async adopt(
    found: FoundHead,
    terms: { epoch: bigint; held: boolean },
    signal: AbortSignal,
  ): Promise<void> {
    const { journal } = this.needs;
    const backup =
      found.head.record?.instance?.state !== InstanceState.DESTROYED && latestIn(found.head);
    if (backup)
      for (const volume of newVolumesOf(journal.read, backup))
        await this.fetcher.volume(backup, volume, signal);
    await journal.commit((tx) => adoptInstance(tx, found, terms));
  }

  /** An instance is of little use without its secrets, and the authority that its memory trusts. */
  async #upload(id: string, signal: AbortSignal): Promise<boolean> {
    if (!this.uploader.isDue(id)) return true;
    await this.#uploadRows(signal);
    return this.uploader.instance(id, signal);
  }

  #uploadRows(signal: AbortSignal): Promise<void> {
    const { journal, bucket, rows } = this.needs;
    return this.#turns.take(PROJECTS, async () => {
      const values = [...rows.read()].sort(([a], [b]) => (a < b ? -1 : 1));
      const fingerprint = hash(
        "sha256",
        values.map(([path, value]) => path + hash("sha256", value)).join(),
      );
      if (fingerprint === journal.read.setting(SENT_ROWS)) return;
      await bucket.generation(signal);
      const last = (await bucket.names(`heads/${PROJECTS}/`, signal)).at(-1)?.split("/")[2] ?? "0";
      const name = `heads/${PROJECTS}/${sortable(Number.parseInt(last, 10) + 1)}-${newId()}`;
      await bucket.put(
        name,
        toBinary(HeadSchema, create(HeadSchema, { rows: Object.fromEntries(values) })),
        signal,
      );
      await bucket.removeHeads(PROJECTS, name, signal);
      await journal.commit((tx) => tx.putSetting(SENT_ROWS, fingerprint));
    });
  }

  #statusOf(record: InstanceRecord) {
    if (!this.uploader.takes(record) || record.instance.state === InstanceState.DESTROYED)
      return undefined;
    const { read } = this.needs.journal;
    const summary = read.heads.summary(idOf(record));
    const { takenAt, snapshotIds } = summary?.announced ?? summary ?? {};
    const isSafe = !summary?.announced && isCurrent(read, record);
    const leftOut = read
      .snapshots(idOf(record))
      .find(({ snapshot }) => this.#damaged.has(snapshot.snapshotId));
    const failure =
      (this.uploader.isDue(idOf(record)) && this.#queue?.failures.get(idOf(record))) ||
      (leftOut && `the snapshot ${leftOut.snapshot.snapshotId} is damaged, and is left out`);
    const { isOffloaded } = record;
    return create(BackupStatusSchema, {
      takenAt,
      snapshotIds,
      isOffloaded,
      isCurrent: isSafe,
      failure: failure ? messageOf(failure) : "",
    });
  }

  /** Looks for one head, and for all if that is gone, as when the bucket has been emptied. */
  async #checkHeads(signal: AbortSignal): Promise<void> {
    const subjects = this.needs.journal.read.heads.subjects();
    const sample = subjects[Math.floor(Math.random() * subjects.length)];
    const check = (it: string) =>
      (isUlid(it) ? this.uploader : this.templates).checkHead(it, signal);
    if (!sample || (await check(sample))) return;
    for (const subject of subjects) {
      await check(subject);
      this.#queue?.add(isUlid(subject) ? subject : TEMPLATES);
    }
  }

  /** Gives false if the instance has come to rest first. */
  async #checkpoint(instanceId: string): Promise<boolean> {
    const { engine, verbs } = this.needs;
    const trigger: Trigger = ({ draft }) =>
      void Object.assign(draft.notes, { trigger: "the backup", isBackup: true });
    const operation = await engine
      .submit(verbs.checkpoint, { instanceId }, { trigger, queueMs: Infinity })
      .catch((error) => (BaristaError.from(error).state ? undefined : Promise.reject(error)));
    return !!operation && !!(await engine.untilDone(operation));
  }

  async #checkpointDue(signal: AbortSignal): Promise<void> {
    const { journal, clock } = this.needs;
    const running = journal.read
      .instances([InstanceState.RUNNING, InstanceState.CHECKPOINTING])
      .filter((it) => this.uploader.takes(it));
    this.#checkpointedMs = new Map(
      running.map(idOf).map((id) => [id, this.#checkpointedMs.get(id) ?? clock.now()]),
    );
    for (const [id, lastMs] of this.#checkpointedMs) {
      if (signal.aborted || clock.now() < lastMs + this.settings.backupEveryMs) continue;
      // The next would take the place of one that is still on its way.
      if (this.uploader.isDue(id)) continue;
      this.#checkpointedMs.set(id, clock.now());
      await this.#checkpoint(id).catch((error) =>
        journal.degrade(id, `its backup was not taken: ${messageOf(error)}`),
      );
    }
  }

  async #offloadSleepers(signal: AbortSignal): Promise<void> {
    const { journal, engine, standbys, clock } = this.needs;
    const beforeMs = clock.now() - this.settings.offloadAfterMs;
    let failure: unknown;
    for (const record of journal.read.scanInstances(RESTING_STATES)) {
      const { updatedAt, spec } = record.instance;
      const instanceId = idOf(record);
      const hasSlept = updatedAt && timestampMs(updatedAt) <= beforeMs && !standbys.of(instanceId);
      // A paused reader's view of its volume is among the instance's files, and the bucket has none.
      if (
        record.isOffloaded ||
        !hasSlept ||
        spec.mounts.length > 0 ||
        !isCurrent(journal.read, record)
      )
        continue;
      try {
        const { name, lost } = await readBack(this.needs, instanceId, signal);
        if (lost) {
          await this.uploader.noteLoss(instanceId, lost);
          this.#queue?.add(instanceId);
          continue;
        }
        const trigger: Trigger = ({ tx, draft }) => {
          if (tx.read.heads.summary(instanceId)?.name !== name)
            throw new Error(`${instanceId} has woken meanwhile.`);
          draft.notes.trigger = "its long sleep";
        };
        await engine.untilDone(await engine.submit(this.offload, { instanceId }, { trigger }));
      } catch (error) {
        signal.throwIfAborted();
        failure ??= error;
      }
    }
    if (failure) throw failure;
  }
}
