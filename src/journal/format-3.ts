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
import { decodeInstance, decodeOperation, manifestOf, wipeSecrets } from "./records.js";

/** How format 2 kept a snapshot that was made through E2B's API. */
const E2B_SNAPSHOT = /^e2b-(.+)-[\da-f]{8}$/;

export function toFormat3(db: Database.Database): void {
  db.exec(`CREATE TABLE templates (
    name TEXT PRIMARY KEY, snapshot_id TEXT NOT NULL, record BLOB NOT NULL) STRICT;
    CREATE INDEX templates_by_snapshot ON templates (snapshot_id);`);
  const instances = rowsOf(db, "instances", decodeInstance);
  for (const record of instances.values()) record.guestAddress ||= record.address;

  const insert = db.prepare("REPLACE INTO snapshots VALUES (?, ?, ?)");
  function putManifest(snapshot: Snapshot | undefined, isListed: boolean): void {
    const record = snapshot && instances.get(snapshot.instanceId);
    if (!record) return;
    const bytes = toBinary(SnapshotManifestSchema, manifestOf(record, snapshot));
    insert.run(snapshot.snapshotId, isListed ? snapshot.instanceId : "", bytes);
  }

  const e2bSnapshots = new Map<string, Snapshot>();
  for (const { snapshot } of rowsOf(db, "snapshots", (bytes) =>
    fromBinary(SnapshotManifestSchema, bytes),
  ).values()) {
    putManifest(snapshot, true);
    const name = E2B_SNAPSHOT.exec(snapshot?.name ?? "")?.[1];
    const instance = snapshot && instances.get(snapshot.instanceId)?.instance;
    if (
      !name ||
      !instance ||
      instance.spec.labels["e2b.sandbox"] !== snapshot.instanceId.toLowerCase()
    )
      continue;
    e2bSnapshots.set(name, snapshot);
    // E2B's API had set this so that those snapshots outlived the sandbox.
    if (instance.policy) instance.policy.keepSnapshots = false;
  }
  for (const [name, snapshot] of e2bSnapshots) {
    const { snapshotId, createdAt } = snapshot;
    const labels = { "e2b.snapshot": "true" };
    const template = create(TemplateRecordSchema, { name, snapshotId, createdAt, labels });
    const bytes = toBinary(TemplateRecordSchema, template);
    db.prepare("INSERT INTO templates VALUES (?, ?, ?)").run(name, snapshotId, bytes);
    putManifest({ ...snapshot, name: "" }, false);
  }

  const open = rowsOf(db, "operations", decodeOperation, "finished_ms IS NULL");
  for (const [opId, { operation, notes }] of open) {
    if (operation.kind === "capture_for_fork") operation.kind = "capture";
    if (operation.kind !== "fork") continue;
    const lineage = instances.get(operation.instanceId)?.instance.lineage;
    const { parentInstanceId: instanceId, sourceSnapshotId: pauseSnapshotId = "" } = lineage ?? {};
    const { snapshotId } = notes;
    notes.sourceSnapshotId = snapshotId || pauseSnapshotId;
    if (snapshotId)
      notes.capture = create(CaptureRequestSchema, { instanceId, snapshotId, pauseSnapshotId });
    const captures = rowsOf(
      db,
      "operations",
      decodeOperation,
      "key = ?",
      `the capture for ${opId}`,
    );
    for (const capture of captures.values()) putManifest(capture.notes.captured, false);
  }
  rewrite(db, "operations", OperationRecordSchema, open);

  for (const record of instances.values()) {
    const { state, failedOpId } = record.instance;
    // The manifests now have what it kept for its snapshots.
    if (state === InstanceState.DESTROYED) wipeSecrets(record);
    if (!failedOpId) continue;
    const failed = rowsOf(db, "operations", decodeOperation, "id = ?", failedOpId);
    record.instance.failure = failed.get(failedOpId)?.failure;
  }
  rewrite(db, "instances", InstanceRecordSchema, instances);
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
