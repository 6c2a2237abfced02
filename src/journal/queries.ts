import { create, fromBinary } from "@bufbuild/protobuf";
import type Database from "better-sqlite3";
import { notFound } from "../core/errors.js";
import {
  type Event,
  EventSchema,
  type InstanceState,
  type OciImageRef,
  OciImageRefSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import {
  decodeInstance,
  decodeOperation,
  decodeSnapshot,
  type InstanceRecord,
  type OperationRecord,
  type SnapshotRecord,
} from "./records.js";
import { statementCache } from "./schema.js";
import type { Value } from "./writer.js";

/** Reads what has been committed. Every call returns fresh objects. */
export class Queries {
  readonly #prepare: (sql: string) => Database.Statement;

  constructor(db: Database.Database) {
    this.#prepare = statementCache(db);
  }

  setting(name: string): string | undefined {
    return this.#column<string>("SELECT value FROM settings WHERE name = ?", name)[0];
  }

  findInstance(idOrName: string): InstanceRecord | undefined {
    const sql = "SELECT record FROM instances WHERE id = ? OR name = ?";
    return this.#records(decodeInstance, sql, idOrName.toUpperCase(), idOrName.toLowerCase())[0];
  }

  /** Like findInstance, but an unknown instance is the caller's error. */
  instance(idOrName: string): InstanceRecord {
    const record = this.findInstance(idOrName);
    if (record) return record;
    throw notFound(`There is no instance "${idOrName}". "barista ls" lists them.`);
  }

  /** The instances in any of these states, in the order of their ids. */
  instances(states: InstanceState[]): InstanceRecord[] {
    const sql =
      "SELECT record FROM instances WHERE state IN (SELECT value FROM json_each(?)) ORDER BY id";
    return this.#records(decodeInstance, sql, JSON.stringify(states));
  }

  /** The instances whose network policy is not the default one. */
  instancesWithOpenings(): InstanceRecord[] {
    return this.#records(
      decodeInstance,
      "SELECT record FROM instances WHERE has_openings ORDER BY id",
    );
  }

  addressIsTaken(address: string): boolean {
    return this.#column("SELECT 1 FROM instances WHERE address = ?", address).length > 0;
  }

  operation(opId: string): OperationRecord {
    const [record] = this.#operationsWhere("id = ?", opId.toUpperCase());
    if (record) return record;
    throw notFound(`There is no operation "${opId}".`);
  }

  operationWithKey(key: string): OperationRecord | undefined {
    return this.#operationsWhere("key = ?", key)[0];
  }

  openOperationOn(instanceId: string): OperationRecord | undefined {
    return this.#operationsWhere("instance_id = ? AND finished_ms IS NULL", instanceId)[0];
  }

  openOperations(): OperationRecord[] {
    return this.#operationsWhere("finished_ms IS NULL");
  }

  findSnapshot(snapshotId: string): SnapshotRecord | undefined {
    const sql = "SELECT record FROM snapshots WHERE id = ?";
    return this.#records(decodeSnapshot, sql, snapshotId.toUpperCase())[0];
  }

  /** The snapshots of one instance or of the whole node, oldest first. */
  snapshots(instanceId?: string): SnapshotRecord[] {
    if (!instanceId)
      return this.#records(decodeSnapshot, "SELECT record FROM snapshots ORDER BY id");
    const sql = "SELECT record FROM snapshots WHERE instance_id = ? ORDER BY id";
    return this.#records(decodeSnapshot, sql, instanceId);
  }

  imageNamed(name: string): OciImageRef | undefined {
    const sql = "SELECT source AS image, digest FROM image_names WHERE name = ?";
    const row = this.#prepare(sql).get(name) as Pick<OciImageRef, "image" | "digest"> | undefined;
    return row && create(OciImageRefSchema, row);
  }

  /** Up to `limit` events after the cursor, of one instance or of the whole node. */
  eventsAfter(cursor: bigint, instanceId: string, limit: number): Event[] {
    const decode = (bytes: Uint8Array) => fromBinary(EventSchema, bytes);
    const where = instanceId ? "instance_id = ?" : "? = ''";
    const sql = `SELECT record FROM events WHERE ${where} AND cursor > ? ORDER BY cursor LIMIT ?`;
    return this.#records(decode, sql, instanceId, cursor, limit);
  }

  lastCursor(): bigint {
    const sql = "SELECT seq FROM sqlite_sequence WHERE name = 'events'";
    return BigInt(this.#column<number>(sql)[0] ?? 0);
  }

  #operationsWhere(condition: string, ...values: Value[]): OperationRecord[] {
    const sql = `SELECT record FROM operations WHERE ${condition}`;
    return this.#records(decodeOperation, sql, ...values);
  }

  #records<T>(decode: (bytes: Uint8Array) => T, sql: string, ...values: Value[]): T[] {
    return this.#column<Uint8Array>(sql, ...values).map(decode);
  }

  #column<T>(sql: string, ...values: Value[]): T[] {
    return this.#prepare(sql)
      .pluck()
      .all(...values) as T[];
  }
}
