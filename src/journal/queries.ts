import { create, fromBinary } from "@bufbuild/protobuf";
import type Database from "better-sqlite3";
import { BaristaError, notFound } from "../core/errors.js";
import { RESTING_STATES } from "../core/states.js";
import type { TemplateRecord } from "../gen/barista/journal/v1/journal_pb.js";
import {
  ErrorReason,
  type Event,
  EventSchema,
  InstanceState,
  type OciImageRef,
  OciImageRefSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { HeadQueries } from "./heads.js";
import { ProjectQueries } from "./project-queries.js";
import type { Manifest } from "./records.js";
import {
  decodeInstance,
  decodeManifest,
  decodeOperation,
  decodeTemplate,
  type InstanceRecord,
  type OperationRecord,
  uniqueName,
} from "./records.js";
import { byName, Rows, type Scope, WHOLE_NODE } from "./rows.js";
import { statementCache } from "./schema.js";

/** The setting that holds the cursor of the last event that was pruned. */
export const EVENT_FLOOR = "event_floor";

/** The setting that holds the ids of the disks and snapshots that the journal knows nothing else of. */
export const STRAYS = "strays";

export interface ImageName {
  project: string;
  name: string;
  digest: string;
}

/** A part of a listing: up to `limit` rows, with ids beyond `after`. */
export interface Page {
  after: string;
  limit: number;
}

const WHOLE: Page = { after: "", limit: -1 };

const IN_STATES = "instances WHERE state IN (SELECT value FROM json_each(?))";
const TEMPLATES = byName("templates");

/**
 * Reads what has been committed. Every call returns fresh objects. Asking for a damaged row by its
 * id is an error. A listing leaves it out, so that one row cannot stop the whole node.
 */
export class Queries {
  readonly projects: ProjectQueries;
  readonly heads: HeadQueries;
  readonly #rows: Rows;

  constructor(source: Database.Database | Rows) {
    this.#rows = source instanceof Rows ? source : new Rows(statementCache(source));
    this.projects = new ProjectQueries(this.#rows);
    this.heads = new HeadQueries(this.#rows);
  }

  /** The project in which names are looked up. */
  get project(): string {
    return this.#rows.scope.project;
  }

  within(scope: Scope): Queries {
    return new Queries(this.#rows.within(scope));
  }

  /** Reads only what belongs to one project. */
  of(project: string): Queries {
    return this.within({ project, seesAll: false });
  }

  /** For what is unique across projects, such as an id. */
  get wholeNode(): Queries {
    return this.within(WHOLE_NODE);
  }

  /** What is wrong with each row that a listing left out, by its id. */
  get damagedRows(): Map<string, string> {
    return this.#rows.damaged;
  }

  setting(name: string): string | undefined {
    return this.#rows.column<string>("SELECT value FROM settings WHERE name = ?", name)[0];
  }

  strayIds(): string[] {
    return this.setting(STRAYS)?.split(" ") ?? [];
  }

  findInstance(idOrName: string): InstanceRecord | undefined {
    const rows = "instances WHERE id = ? OR name = ?";
    const name = uniqueName(this.project, idOrName.toLowerCase());
    return this.#rows.one(decodeInstance, rows, idOrName.toUpperCase(), name);
  }

  /** Like findInstance, but an unknown instance is the caller's error. */
  instance(idOrName: string): InstanceRecord {
    const record = this.findInstance(idOrName);
    if (record) return record;
    const message = `There is no instance "${idOrName}". "barista ls" lists them.`;
    throw new BaristaError(ErrorReason.INSTANCE_NOT_FOUND, message);
  }

  /** The instances in any of these states, in the order of their ids. */
  instances(states: InstanceState[], { after, limit } = WHOLE): InstanceRecord[] {
    const rows = `${IN_STATES} AND id > ? ORDER BY id LIMIT ?`;
    return this.#rows.list(decodeInstance, rows, JSON.stringify(states), after, limit);
  }

  /** Likewise, for a node of any size: it reads a few at a time, and so sees commits made meanwhile. */
  scanInstances(states: InstanceState[]): Iterable<InstanceRecord> {
    return this.#rows.scan(decodeInstance, IN_STATES, JSON.stringify(states));
  }

  /** Those whose record has this text. The search of the bytes saves decoding all others. */
  instancesMentioning(text: string, states: InstanceState[]): InstanceRecord[] {
    const rows = `${IN_STATES} AND instr(record, CAST(? AS BLOB)) ORDER BY id`;
    return this.#rows.list(decodeInstance, rows, JSON.stringify(states), text);
  }

  countInstances(state: InstanceState): number {
    return (
      this.#rows.column<number>("SELECT count(*) FROM instances WHERE state = ?", state)[0] ?? 0
    );
  }

  /** The instances whose network policy is not the default one. */
  instancesWithOpenings(): InstanceRecord[] {
    return this.#rows.list(decodeInstance, "instances WHERE has_openings ORDER BY id");
  }

  /** The instances that have a deadline or an alarm. */
  instancesWithTimes(): InstanceRecord[] {
    return this.#rows.list(
      decodeInstance,
      "instances WHERE deadline_ms NOTNULL OR wake_ms NOTNULL",
    );
  }

  /** Those of the ids that belong to no instance, or to a destroyed one. It decodes no record. */
  withoutLiveInstance(ids: string[]): string[] {
    return this.#missingFrom(
      `instances WHERE id = value AND state != ${InstanceState.DESTROYED}`,
      ids,
    );
  }

  /** Those of the ids that belong to no snapshot. It decodes no record. */
  withoutSnapshot(ids: string[]): string[] {
    return this.#missingFrom("snapshots WHERE id = value", ids);
  }

  addressIsTaken(address: string): boolean {
    return this.#rows.column("SELECT 1 FROM instances WHERE address = ?", address).length > 0;
  }

  instanceAt(address: string): InstanceRecord | undefined {
    return this.#rows.list(decodeInstance, "instances WHERE address = ?", address)[0];
  }

  countAddresses(): number {
    return this.#rows.column<number>("SELECT count(address) FROM instances")[0] ?? 0;
  }

  /** Some instances that have an address, no sandbox and no operation. */
  restingWithAddress(limit: number): InstanceRecord[] {
    const rows = `instances WHERE state IN (${RESTING_STATES}) AND address NOTNULL AND NOT EXISTS
      (SELECT 1 FROM operations WHERE instance_id = instances.id AND finished_ms IS NULL) LIMIT ?`;
    return this.#rows.list(decodeInstance, rows, limit);
  }

  findOperation(opId: string): OperationRecord | undefined {
    return this.#rows.one(decodeOperation, "operations WHERE id = ?", opId.toUpperCase());
  }

  operation(opId: string): OperationRecord {
    const record = this.findOperation(opId);
    if (record) return record;
    throw notFound(`There is no operation "${opId}".`);
  }

  operationWithKey(key: string): OperationRecord | undefined {
    return this.#rows.one(decodeOperation, "operations WHERE key = ?", key);
  }

  openOperationOn(instanceId: string): OperationRecord | undefined {
    const rows = "operations WHERE instance_id = ? AND finished_ms IS NULL";
    return this.#rows.one(decodeOperation, rows, instanceId);
  }

  openOperations(): OperationRecord[] {
    return this.#rows.list(decodeOperation, "operations WHERE finished_ms IS NULL");
  }

  operationsEndedBefore(timeMs: number, limit: number): string[] {
    return this.#rows.column(
      "SELECT id FROM operations WHERE finished_ms < ? LIMIT ?",
      timeMs,
      limit,
    );
  }

  lastOperationEndMs(): number {
    return this.#rows.column<number | null>("SELECT max(finished_ms) FROM operations")[0] ?? 0;
  }

  /** Also finds a snapshot that no instance lists. */
  findSnapshot(snapshotId: string): Manifest | undefined {
    return this.#rows.one(decodeManifest, "snapshots WHERE id = ?", snapshotId.toUpperCase());
  }

  /** The snapshots that one instance lists, or that any does, oldest first. */
  snapshots(instanceId = "", { after, limit } = WHOLE): Manifest[] {
    const rows = `snapshots WHERE instance_id ${instanceId ? "=" : "!="} ? AND id > ? ORDER BY id LIMIT ?`;
    return this.#rows.list(decodeManifest, rows, instanceId, after, limit);
  }

  /** The listed snapshots that have this name. The search of the bytes saves decoding all others. */
  snapshotsNamed(name: string): Manifest[] {
    const rows = `snapshots WHERE project = :project AND instance_id != ''
      AND instr(record, CAST(? AS BLOB)) ORDER BY id`;
    const wanted = name.toLowerCase();
    if (!wanted) return [];
    return this.#rows
      .list(decodeManifest, rows, wanted)
      .filter((it) => it.snapshot.name === wanted);
  }

  /** Every snapshot, listed or not, oldest first. It reads like `scanInstances`. */
  scanManifests(): Iterable<Manifest> {
    return this.#rows.scan(decodeManifest, "snapshots WHERE TRUE");
  }

  /** The instances that are not destroyed, and the snapshots, whose records a scan has found damaged. */
  damagedLiveIds(): string[] {
    const ids = [...this.damagedRows.keys()];
    const [noInstance, noSnapshot] = [this.withoutLiveInstance(ids), this.withoutSnapshot(ids)];
    return ids.filter((id) => !noInstance.includes(id) || !noSnapshot.includes(id));
  }

  isListed(snapshotId: string): boolean {
    return (
      this.#rows.column("SELECT 1 FROM snapshots WHERE id = ? AND instance_id != ''", snapshotId)
        .length > 0
    );
  }

  /** The snapshots that neither an instance's list nor a template refers to. */
  unnamedSnapshotIds(): string[] {
    return this.#rows.column(
      "SELECT id FROM snapshots WHERE instance_id = '' AND id NOT IN (SELECT snapshot_id FROM templates)",
    );
  }

  findTemplate(name: string): TemplateRecord | undefined {
    return this.#rows.one(
      decodeTemplate,
      `${TEMPLATES} WHERE project = :project AND name = ?`,
      name.toLowerCase(),
    );
  }

  templates(): TemplateRecord[] {
    return this.#rows.list(decodeTemplate, `${TEMPLATES} ORDER BY project, name`);
  }

  /** True for a damaged one too. */
  hasTemplateRow(project: string, name: string): boolean {
    const sql = "SELECT 1 FROM templates WHERE project = ? AND name = ?";
    return this.#rows.column(sql, project, name).length > 0;
  }

  templateManifests(): Manifest[] {
    return this.#rows.list(
      decodeManifest,
      "snapshots WHERE id IN (SELECT snapshot_id FROM templates)",
    );
  }

  templateNamesOf(snapshotId: string): string[] {
    return this.#rows.column("SELECT name FROM templates WHERE snapshot_id = ?", snapshotId);
  }

  newestSnapshotId(instanceId: string): string {
    const sql = "SELECT id FROM snapshots WHERE instance_id = ? ORDER BY id DESC LIMIT 1";
    return this.#rows.column<string>(sql, instanceId)[0] ?? "";
  }

  imageNamed(name: string): OciImageRef | undefined {
    const sql =
      "SELECT source AS image, digest FROM image_names WHERE project = :project AND name = ?";
    const [row] = this.#rows.all<Pick<OciImageRef, "image" | "digest">>(sql, name);
    return row && create(OciImageRefSchema, row);
  }

  imageNames(): ImageName[] {
    return this.#rows.all("SELECT project, name, digest FROM image_names ORDER BY name");
  }

  /** Up to `limit` events after the cursor, of one instance or of the whole node. */
  eventsAfter(cursor: bigint, instanceId: string, limit: number): Event[] {
    const decode = (bytes: Uint8Array) => fromBinary(EventSchema, bytes);
    const rows = `events WHERE ${ofInstance(instanceId)} AND cursor > ? ORDER BY cursor LIMIT ?`;
    const sql = `SELECT record FROM ${rows}`;
    return this.#rows.column<Uint8Array>(sql, instanceId, cursor, limit).map(decode);
  }

  /** Of the `limit` oldest events, the last one that is older than the time. */
  lastCursorBefore(timeMs: number, limit: number): bigint | undefined {
    const oldest = "SELECT cursor, at_ms FROM events ORDER BY cursor LIMIT ?";
    const sql = `SELECT max(cursor) FROM (${oldest}) WHERE at_ms < ?`;
    const [cursor] = this.#rows.column<number | null>(sql, limit, timeMs);
    return cursor ? BigInt(cursor) : undefined;
  }

  /** The events up to this cursor have been pruned. */
  eventFloor(): bigint {
    return BigInt(this.setting(EVENT_FLOOR) ?? 0);
  }

  lastCursor(): bigint {
    const sql = "SELECT seq FROM sqlite_sequence WHERE name = 'events'";
    return BigInt(this.#rows.column<number>(sql)[0] ?? 0);
  }

  #missingFrom(rows: string, ids: string[]): string[] {
    const sql = `SELECT value FROM json_each(?) WHERE NOT EXISTS (SELECT 1 FROM ${rows})`;
    return this.#rows.column(sql, JSON.stringify(ids));
  }
}

/** A condition that takes the instance's id, and that every row meets if this is empty. */
function ofInstance(instanceId: string): string {
  return instanceId ? "instance_id = ?" : "? = ''";
}
