// Format 3 makes each snapshot's record a manifest that needs no instance, and adds templates.

import {
  create,
  type DescMessage,
  fromBinary,
  type MessageShape,
  toBinary,
} from "@bufbuild/protobuf";
import type Database from "better-sqlite3";
import {
  CaptureRequestSchema,
  InstanceRecordSchema,
  OperationRecordSchema,
  SnapshotManifestSchema,
  TemplateRecordSchema,
} from "../gen/barista/journal/v1/journal_pb.js";
import type { Snapshot } from "../gen/barista/node/v1alpha1/node_pb.js";
import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { InstanceRecord, OperationRecord } from "./records.js";
import {
  decodeInstance,
  decodeOperation,
  deletesSnapshot,
  manifestOf,
  wipeSecrets,
} from "./records.js";

/** How format 2 kept a snapshot that was made through E2B's API. */
const E2B_SNAPSHOT = /^e2b-(.+)-[\da-f]{8}$/;

type Instances = Map<string, InstanceRecord>;
type Operations = Map<string, OperationRecord>;

export function toFormat3(db: Database.Database): void {
  db.exec(`CREATE TABLE templates (
    name TEXT PRIMARY KEY, snapshot_id TEXT NOT NULL, record BLOB NOT NULL) STRICT;
    CREATE INDEX templates_by_snapshot ON templates (snapshot_id);`);
  const instances = rowsOf(db, "instances", decodeInstance);
  const open = rowsOf(db, "operations", decodeOperation, "finished_ms IS NULL");
  const decodeSnapshot = (bytes: Uint8Array) => fromBinary(SnapshotManifestSchema, bytes).snapshot;
  const snapshots = [...rowsOf(db, "snapshots", decodeSnapshot).values()].filter((it) => !!it);

  for (const record of instances.values()) record.guestAddress ||= record.address;
  for (const snapshot of snapshots) putManifest(db, instances, snapshot, true);
  makeTemplates(db, instances, open, snapshots);
  for (const record of open.values()) upgradeOperation(db, instances, record);
  for (const record of instances.values()) upgradeInstance(db, record);
  rewrite(db, "operations", OperationRecordSchema, open);
  rewrite(db, "instances", InstanceRecordSchema, instances);
}

function putManifest(
  db: Database.Database,
  instances: Instances,
  snapshot: Snapshot,
  isListed: boolean,
): void {
  const record = instances.get(snapshot.instanceId);
  if (!record) return;
  const bytes = toBinary(SnapshotManifestSchema, manifestOf(record, snapshot));
  const listedBy = isListed ? snapshot.instanceId : "";
  db.prepare("REPLACE INTO snapshots VALUES (?, ?, ?)").run(snapshot.snapshotId, listedBy, bytes);
}

/** The newest of E2B's snapshots of each name becomes a template, unless its files are going. */
function makeTemplates(
  db: Database.Database,
  instances: Instances,
  open: Operations,
  snapshots: Snapshot[],
): void {
  const newest = new Map<string, Snapshot>();
  for (const snapshot of snapshots) {
    const name = E2B_SNAPSHOT.exec(snapshot.name)?.[1];
    const instance = instances.get(snapshot.instanceId)?.instance;
    if (!name || instance?.spec.labels["e2b.sandbox"] !== snapshot.instanceId.toLowerCase())
      continue;
    if (![...open.values()].some((it) => deletesSnapshot(it, snapshot))) newest.set(name, snapshot);
    // E2B's API had set this so that those snapshots outlived the sandbox.
    if (instance.policy) instance.policy.keepSnapshots = false;
  }
  for (const [name, snapshot] of newest) {
    const { snapshotId, createdAt } = snapshot;
    const labels = { "e2b.snapshot": "true" };
    const template = create(TemplateRecordSchema, { name, snapshotId, createdAt, labels });
    const bytes = toBinary(TemplateRecordSchema, template);
    db.prepare("INSERT INTO templates VALUES (?, ?, ?)").run(name, snapshotId, bytes);
    putManifest(db, instances, { ...snapshot, name: "" }, false);
  }
}

/** An open fork now refers to its source's snapshot, and one that was taken for it has a manifest. */
function upgradeOperation(
  db: Database.Database,
  instances: Instances,
  { operation, notes }: OperationRecord,
): void {
  if (operation.kind === "capture_for_fork") operation.kind = "capture";
  if (operation.kind !== "fork") return;
  const lineage = instances.get(operation.instanceId)?.instance.lineage;
  const { parentInstanceId: instanceId, sourceSnapshotId: namedId = "" } = lineage ?? {};
  const { snapshotId } = notes;
  notes.sourceSnapshotId = snapshotId || namedId;
  if (!snapshotId) return;
  notes.capture = create(CaptureRequestSchema, {
    instanceId,
    snapshotId,
    pauseSnapshotId: namedId,
  });
  const key = `the capture for ${operation.opId}`;
  const [capture] = rowsOf(db, "operations", decodeOperation, "key = ?", key).values();
  if (capture?.notes.captured) putManifest(db, instances, capture.notes.captured, false);
}

function upgradeInstance(db: Database.Database, record: InstanceRecord): void {
  const { state, failedOpId } = record.instance;
  if (state === InstanceState.DESTROYED) {
    // The manifests now have what it kept for its snapshots.
    wipeSecrets(record);
    record.address = "";
  }
  if (!failedOpId) return;
  const [failed] = rowsOf(db, "operations", decodeOperation, "id = ?", failedOpId).values();
  record.instance.failure = failed?.failure;
}

/** The records by their ids, in that order. A damaged one is left as it is, and is reported later. */
function rowsOf<T>(
  db: Database.Database,
  table: string,
  decode: (bytes: Uint8Array) => T,
  where = "TRUE",
  ...values: string[]
) {
  const records = new Map<string, T>();
  const sql = `SELECT id, record FROM ${table} WHERE ${where} ORDER BY id`;
  for (const { id, record } of db
    .prepare<string[], { id: string; record: Uint8Array }>(sql)
    .all(...values)) {
    try {
      records.set(id, decode(record));
    } catch {}
  }
  return records;
}

function rewrite<Desc extends DescMessage>(
  db: Database.Database,
  table: string,
  schema: Desc,
  records: Map<string, MessageShape<Desc>>,
): void {
  const update = db.prepare(`UPDATE ${table} SET record = ? WHERE id = ?`);
  for (const [id, record] of records) update.run(toBinary(schema, record), id);
}
