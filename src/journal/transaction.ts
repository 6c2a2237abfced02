import { create, equals, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import { timestampFromMs, timestampMs } from "@bufbuild/protobuf/wkt";
import type { TemplateRecord } from "../gen/barista/journal/v1/journal_pb.js";
import {
  InstanceRecordSchema,
  OperationRecordSchema,
  SnapshotManifestSchema,
  TemplateRecordSchema,
} from "../gen/barista/journal/v1/journal_pb.js";
import { NetworkPolicySchema } from "../gen/barista/node/v1alpha1/network_pb.js";
import {
  type Event,
  EventSchema,
  InstanceState,
  type OciImageRef,
  type Operation,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { HeadWrites } from "./heads.js";
import { ProjectWrites } from "./project-writes.js";
import { EVENT_FLOOR, type ImageName, type Queries } from "./queries.js";
import type { Manifest } from "./records.js";
import {
  fullBytesOf,
  type InstanceRecord,
  idOf,
  type OperationRecord,
  uniqueName,
} from "./records.js";
import type { Write } from "./writer.js";

/**
 * Collects changes that are then stored together or not at all. No other transaction runs
 * meanwhile, so what `read` shows stays true, though it does not show this transaction's changes.
 */
export class Transaction {
  readonly events: Event[] = [];
  readonly operations: Operation[] = [];
  readonly #writes: Write[] = [];
  readonly projects = new ProjectWrites(this.#writes);
  readonly heads = new HeadWrites(this.#writes);
  readonly #edited = new Map<string, InstanceRecord>();

  constructor(
    readonly read: Queries,
    readonly nowMs: number,
  ) {}

  addInstance(record: InstanceRecord): void {
    this.#edited.set(idOf(record), record);
  }

  /** The instance's record, to be changed in place. */
  edit(instanceId: string): InstanceRecord {
    const record = this.#edited.get(instanceId) ?? this.read.wholeNode.instance(instanceId);
    this.#edited.set(instanceId, record);
    return record;
  }

  /** The records that this stores. One that gives up its address comes before one that takes it. */
  get instances(): InstanceRecord[] {
    return [...this.#edited.values()].sort((a, b) => Number(!!a.address) - Number(!!b.address));
  }

  edits(instanceId: string): boolean {
    return this.#edited.has(instanceId);
  }

  /** The project of an instance that is there or is being added, and otherwise the scope's own. */
  projectOf(instanceId: string): string {
    const record = this.#edited.get(instanceId) ?? this.read.findInstance(instanceId);
    return record?.instance.project ?? this.read.project;
  }

  /** Stores an operation. The idempotency key is given when it is first stored. */
  putOperation(record: OperationRecord, key?: string): void {
    const { opId, instanceId, finishedAt } = record.operation;
    this.operations.push(record.operation);
    this.#writes.push([
      `INSERT INTO operations VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id)
       DO UPDATE SET finished_ms = excluded.finished_ms, record = excluded.record`,
      opId,
      key ?? null,
      (!record.isComposite && instanceId) || null,
      finishedAt ? timestampMs(finishedAt) : null,
      toBinary(OperationRecordSchema, record),
      record.operation.project,
    ]);
  }

  /** Stores a manifest, and lists it under its instance unless that is not wanted. */
  putSnapshot(manifest: Manifest, isListed = true): void {
    const { snapshotId, instanceId } = manifest.snapshot;
    const bytes = toBinary(SnapshotManifestSchema, {
      ...manifest,
      fullBytes: fullBytesOf(manifest),
    });
    this.#writes.push([
      "REPLACE INTO snapshots VALUES (?, ?, ?, ?)",
      snapshotId,
      isListed ? instanceId : "",
      bytes,
      manifest.instance.project,
    ]);
  }

  unlistSnapshot(snapshotId: string): void {
    this.#writes.push(["UPDATE snapshots SET instance_id = '' WHERE id = ?", snapshotId]);
  }

  deleteSnapshot(snapshotId: string): void {
    this.#writes.push(["DELETE FROM snapshots WHERE id = ?", snapshotId]);
  }

  putTemplate(template: TemplateRecord): void {
    const bytes = toBinary(TemplateRecordSchema, template);
    this.#writes.push([
      "REPLACE INTO templates VALUES (?, ?, ?, ?)",
      template.project,
      template.name,
      template.snapshotId,
      bytes,
    ]);
  }

  deleteTemplate({ project, name }: TemplateRecord): void {
    this.#writes.push(["DELETE FROM templates WHERE project = ? AND name = ?", project, name]);
  }

  nameImage(
    project: string,
    name: string,
    { image, digest }: Pick<OciImageRef, "image" | "digest">,
  ): void {
    this.#writes.push([
      "REPLACE INTO image_names VALUES (?, ?, ?, ?)",
      project,
      name,
      image,
      digest,
    ]);
  }

  /** A name that has moved to another image meanwhile stays. */
  unnameImage({ project, name, digest }: ImageName): void {
    const sql = "DELETE FROM image_names WHERE project = ? AND name = ? AND digest = ?";
    this.#writes.push([sql, project, name, digest]);
  }

  putSetting(name: string, value: string): void {
    this.#writes.push(["REPLACE INTO settings VALUES (?, ?)", name, value]);
  }

  emit(content: MessageInitShape<typeof EventSchema>): void {
    const event = create(EventSchema, content);
    event.cursor = (this.events.at(-1)?.cursor ?? this.read.lastCursor()) + 1n;
    event.at = timestampFromMs(this.nowMs);
    this.events.push(event);
    this.#writes.push([
      `INSERT INTO events VALUES (?, ?, ?, ?, coalesce(
       (SELECT project FROM operations WHERE id = ?), (SELECT project FROM instances WHERE id = ?), ?))`,
      event.cursor,
      event.instanceId,
      this.nowMs,
      toBinary(EventSchema, event),
      event.opId,
      event.instanceId,
      // An operation's first event comes before its row. An event of the node's own is no project's.
      event.opId && this.read.project,
    ]);
  }

  /** Deletes the events up to this cursor, and notes that they are gone. */
  forgetEvents(lastCursor: bigint): void {
    this.#writes.push(["DELETE FROM events WHERE cursor <= ?", lastCursor]);
    this.putSetting(EVENT_FLOOR, String(lastCursor));
  }

  /** Deletes operations that have ended, and so frees their idempotency keys. */
  forgetOperations(opIds: string[]): void {
    for (const opId of opIds) this.#writes.push(["DELETE FROM operations WHERE id = ?", opId]);
  }

  /** Deletes the destroyed instances to which no operation and no snapshot refers. */
  forgetDestroyed(): void {
    this.#writes.push([
      `DELETE FROM instances WHERE state = ? AND id NOT IN (
       SELECT instance_id FROM operations WHERE instance_id NOTNULL
       UNION SELECT instance_id FROM snapshots)`,
      InstanceState.DESTROYED,
    ]);
  }

  /** All that has to be written. */
  writes(): Write[] {
    const instances = this.instances.map((record): Write => {
      const { state, policy, spec, wakeAt, project } = record.instance;
      const hasOpenings =
        spec.egress?.mediated ||
        (!!spec.network && !equals(NetworkPolicySchema, spec.network, create(NetworkPolicySchema)));
      record.instance.updatedAt = timestampFromMs(this.nowMs);
      // A destroyed instance gives up its name, and has given up its address.
      const alive = state !== InstanceState.DESTROYED;
      return [
        `INSERT INTO instances VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
         state = excluded.state, name = excluded.name, address = excluded.address,
         has_openings = excluded.has_openings, deadline_ms = excluded.deadline_ms,
         record = excluded.record, wake_ms = excluded.wake_ms`,
        idOf(record),
        state,
        alive && policy?.name ? uniqueName(project, policy.name) : null,
        record.address || null,
        Number(alive && state !== InstanceState.DESTROYING && hasOpenings),
        alive && policy?.deadline ? timestampMs(policy.deadline) : null,
        toBinary(InstanceRecordSchema, record),
        alive && wakeAt ? timestampMs(wakeAt) : null,
        project,
      ];
    });
    return [...instances, ...this.#writes];
  }
}
