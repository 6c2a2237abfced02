import type Database from "better-sqlite3";
import { invalid } from "../core/errors.js";
import { openSqlite } from "../host/sqlite.js";
import { toFormat3 } from "./format-3.js";
import { TO_FORMAT_4 } from "./format-4.js";
import { TO_FORMAT_5 } from "./format-5.js";

/**
 * One entry for each version of the format. A released entry never changes. Each row holds a
 * message of barista.journal.v1, beside copies of the fields that rows are looked up by.
 */
export const MIGRATIONS: (string | ((db: Database.Database) => void))[] = [
  `CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;
   CREATE TABLE instances (
     id TEXT PRIMARY KEY, state INTEGER NOT NULL, name TEXT UNIQUE, address TEXT UNIQUE,
     has_openings INTEGER NOT NULL, deadline_ms INTEGER, record BLOB NOT NULL) STRICT;
   CREATE INDEX instances_with_openings ON instances (id) WHERE has_openings;
   CREATE INDEX instances_by_deadline ON instances (deadline_ms) WHERE deadline_ms IS NOT NULL;
   CREATE INDEX instances_by_state ON instances (state, id);
   CREATE TABLE operations (
     id TEXT PRIMARY KEY, key TEXT UNIQUE, instance_id TEXT, finished_ms INTEGER,
     record BLOB NOT NULL) STRICT;
   CREATE UNIQUE INDEX one_open_operation ON operations (instance_id) WHERE finished_ms IS NULL;
   CREATE INDEX operations_by_end ON operations (finished_ms);
   CREATE TABLE snapshots (id TEXT PRIMARY KEY, instance_id TEXT NOT NULL, record BLOB NOT NULL) STRICT;
   CREATE INDEX snapshots_by_instance ON snapshots (instance_id, id);
   CREATE TABLE image_names (name TEXT PRIMARY KEY, source TEXT NOT NULL, digest TEXT NOT NULL) STRICT;
   CREATE TABLE events (
     cursor INTEGER PRIMARY KEY AUTOINCREMENT, instance_id TEXT NOT NULL, at_ms INTEGER NOT NULL,
     record BLOB NOT NULL) STRICT;
   CREATE INDEX events_by_instance ON events (instance_id, cursor);`,
  `ALTER TABLE instances ADD COLUMN wake_ms INTEGER;
   CREATE INDEX instances_by_alarm ON instances (wake_ms) WHERE wake_ms IS NOT NULL;`,
  toFormat3,
  TO_FORMAT_4,
  TO_FORMAT_5,
];

/** Opens the journal's database, and brings its format up to date. */
export function openDatabase(path: string): Database.Database {
  const db = openSqlite(path);
  db.pragma("journal_mode = WAL");
  // A database that is already in WAL mode opens as NORMAL, which a power cut can roll back.
  db.pragma("synchronous = FULL");
  db.pragma("secure_delete = ON");

  const version = Number(db.pragma("user_version", { simple: true }));
  if (version > MIGRATIONS.length) {
    db.close();
    throw invalid(`${path} was written by a newer Barista (format ${version}). Upgrade Barista.`);
  }
  if (version < MIGRATIONS.length) {
    db.transaction(() => {
      for (const migration of MIGRATIONS.slice(version)) {
        if (typeof migration === "string") db.exec(migration);
        else migration(db);
      }
      db.pragma(`user_version = ${MIGRATIONS.length}`);
    })();
    // A migration may have wiped secrets, which the log would keep.
    db.pragma("wal_checkpoint(TRUNCATE)");
  }
  return db;
}

/** Prepares each statement once. */
export function statementCache(db: Database.Database): (sql: string) => Database.Statement {
  const prepared = new Map<string, Database.Statement>();
  return (sql) => {
    const statement = prepared.get(sql) ?? db.prepare(sql);
    prepared.set(sql, statement);
    return statement;
  };
}
