// Runs the journal's queries, within a scope. A scope narrows every table to one project's rows, so no
// query has to remember to.
import type Database from "better-sqlite3";
import { messageOf } from "../core/errors.js";
import { DEFAULT_PROJECT } from "../core/projects.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import type { Value } from "./writer.js";

/** Names are looked up in the project, which a query knows as `:project`. */
export type Scope = Pick<Caller, "project" | "seesAll">;

export const WHOLE_NODE: Scope = { project: DEFAULT_PROJECT, seesAll: true };

export const PROJECT_TABLES = [
  ...["instances", "operations", "snapshots", "events", "templates", "image_names", "image_claims"],
  ...["secrets", "keys", "quotas", "usage", "volumes", "capsules", "build_cache"],
];
const NARROWED = `WITH ${PROJECT_TABLES.map(
  (table) => `${table} AS NOT MATERIALIZED (SELECT * FROM main.${table} WHERE project = :project)`,
)}`;

/** How many records a scan holds at once. */
const SCAN_ROWS = 128;

type Decoder<T> = (bytes: Uint8Array) => T;
type Row = { id: string; record: Uint8Array };

/** Where a method takes `rows`, that is what follows FROM in a query for an id and a record. */
export class Rows {
  constructor(
    private readonly prepare: (sql: string) => Database.Statement,
    readonly scope = WHOLE_NODE,
    /** What is wrong with each row that a listing left out, by its id. */
    readonly damaged = new Map<string, string>(),
  ) {}

  within(scope: Scope): Rows {
    return new Rows(this.prepare, scope, this.damaged);
  }

  all<T>(sql: string, ...values: Value[]): T[] {
    return this.#statement(sql).all(...values, { project: this.scope.project }) as T[];
  }

  column<T>(sql: string, ...values: Value[]): T[] {
    return this.#statement(sql)
      .pluck()
      .all(...values, { project: this.scope.project }) as T[];
  }

  one<T>(decode: Decoder<T>, rows: string, ...values: Value[]): T | undefined {
    const [row] = this.#records(rows, values);
    return row && decodeRow(decode, row);
  }

  list<T>(decode: Decoder<T>, rows: string, ...values: Value[]): T[] {
    return this.#intact(decode, this.#records(rows, values));
  }

  *scan<T>(decode: Decoder<T>, rows: string, ...values: Value[]): Iterable<T> {
    for (let after: string | undefined = ""; after !== undefined; ) {
      const page = `${rows} AND id > ? ORDER BY id LIMIT ?`;
      const some = this.#records(page, [...values, after, SCAN_ROWS]);
      yield* this.#intact(decode, some);
      after = some.at(SCAN_ROWS - 1)?.id;
    }
  }

  #intact<T>(decode: Decoder<T>, rows: Row[]): T[] {
    return rows.flatMap((row) => {
      try {
        return [decodeRow(decode, row)];
      } catch (error) {
        this.damaged.set(row.id, messageOf(error));
        return [];
      }
    });
  }

  #records(rows: string, values: Value[]): Row[] {
    return this.all(`SELECT id, record FROM ${rows}`, ...values);
  }

  #statement(sql: string): Database.Statement {
    return this.prepare(this.scope.seesAll ? sql : `${NARROWED} ${sql}`);
  }
}

/** For a table whose rows have a name in place of an id. */
export const byName = (table: string) => `(SELECT name AS id, * FROM ${table})`;

function decodeRow<T>(decode: Decoder<T>, { id, record }: Row): T {
  try {
    return decode(record);
  } catch (error) {
    const advice = "Its files are kept. Restore journal.db from a backup to reach it again.";
    throw new Error(`The journal's record of ${id} is damaged (${messageOf(error)}). ${advice}`);
  }
}
