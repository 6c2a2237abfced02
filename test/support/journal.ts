import { join } from "node:path";
import { fromBinary, toBinary } from "@bufbuild/protobuf";
import Database from "better-sqlite3";
import {
  InstanceRecordSchema,
  SnapshotManifestSchema,
} from "../../src/gen/barista/journal/v1/journal_pb.js";
import type { TestNode } from "./node.js";

/** An instance as the journal has it, secrets included. */
export function recordOf(node: TestNode, id: string) {
  const db = new Database(join(node.dataDir, "journal.db"), { readonly: true });
  const bytes = db.prepare("SELECT record FROM instances WHERE id = ?").pluck().get(id);
  db.close();
  return fromBinary(InstanceRecordSchema, bytes as Uint8Array);
}

/** Stops the node, lets `change` at its journal, and starts it again. */
export async function editJournal(node: TestNode, change: (db: Database.Database) => void) {
  await node.kill();
  const db = new Database(join(node.dataDir, "journal.db"));
  change(db);
  db.close();
  await node.launch();
}

/** Gives snapshots the keys that they would have if another host had saved them. */
export function rekey(node: TestNode, keysById: Record<string, object>) {
  return editJournal(node, (db) => {
    for (const [id, keys] of Object.entries(keysById)) {
      const bytes = db.prepare("SELECT record FROM snapshots WHERE id = ?").pluck().get(id);
      const record = fromBinary(SnapshotManifestSchema, bytes as Uint8Array);
      Object.assign(record.snapshot ?? {}, keys);
      const changed = toBinary(SnapshotManifestSchema, record);
      db.prepare("UPDATE snapshots SET record = ? WHERE id = ?").run(changed, id);
    }
  });
}
