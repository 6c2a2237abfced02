import { rmSync } from "node:fs";
import { join } from "node:path";
import type Database from "better-sqlite3";
import { hasErrno } from "../../core/errors.js";
import { openSqlite } from "../../host/sqlite.js";
import { Damage } from "./framing.js";
import type { Job } from "./job.js";
import { type Entry, Pack } from "./pack.js";

const INDEX_FILE = "index-1.db";

const SCHEMA = `
  CREATE TABLE IF NOT EXISTS packs (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT UNIQUE) STRICT;
  CREATE TABLE IF NOT EXISTS pages (hash BLOB PRIMARY KEY, pack INTEGER, slot INTEGER)
    STRICT, WITHOUT ROWID`;

export interface PageLocation {
  pack: string;
  slot: number;
}

/**
 * Finds a page by its hash. It is only a hint: no snapshot needs it, what it says is checked before
 * anything relies on it, and it is made anew from the packs if it is lost.
 */
export class PageIndex {
  readonly #find: Database.Statement<[Uint8Array], PageLocation>;

  private constructor(private readonly db: Database.Database) {
    db.pragma("auto_vacuum = FULL");
    db.pragma("journal_mode = WAL");
    db.pragma("synchronous = NORMAL");
    db.exec(SCHEMA);
    this.#find = db.prepare(
      "SELECT name AS pack, slot FROM pages JOIN packs ON id = pages.pack WHERE hash = ?",
    );
  }

  /** The work may be run a second time, on a new index. */
  static with<T>(job: Job, work: (index: PageIndex) => T): T {
    const path = join(job.dir, INDEX_FILE);
    const attempt = () => {
      const db = openSqlite(path);
      try {
        const index = new PageIndex(db);
        index.#catchUp(job);
        return work(index);
      } finally {
        db.close();
      }
    };
    try {
      return attempt();
    } catch (error) {
      if (!hasErrno(error, "SQLITE_CORRUPT", "SQLITE_CORRUPT_INDEX", "SQLITE_NOTADB")) throw error;
      for (const ending of ["-wal", "-shm", ""]) rmSync(path + ending, { force: true });
      return attempt();
    }
  }

  find(hash: Uint8Array): PageLocation | undefined {
    return this.#find.get(hash);
  }

  /** A page that is known already stays where it is. */
  add(pack: string, entries: Entry[]): void {
    const insert = this.db.prepare("INSERT OR IGNORE INTO pages VALUES (?, ?, ?)");
    this.db.transaction(() => {
      this.db.prepare("INSERT OR IGNORE INTO packs (name) VALUES (?)").run(pack);
      const id = this.#idOf(pack);
      for (const { hash, slot } of entries) insert.run(hash, id, slot);
    })();
  }

  forget(pack: string, entries: Entry[]): void {
    const forget = this.db.prepare("DELETE FROM pages WHERE hash = ? AND pack = ?");
    const id = this.#idOf(pack);
    this.db.transaction(() => {
      for (const { hash } of entries) forget.run(hash, id);
    })();
  }

  /** Forgets a pack's pages without asking the pack. It reads the whole index. */
  distrust(pack: string): void {
    this.db.prepare("DELETE FROM pages WHERE pack = ?").run(this.#idOf(pack));
  }

  /** For a pack whose pages have been forgotten, and whose file is about to go. */
  drop(pack: string): void {
    this.db.prepare("DELETE FROM packs WHERE name = ?").run(pack);
  }

  #idOf(pack: string): unknown {
    return this.db.prepare("SELECT id FROM packs WHERE name = ?").pluck().get(pack) ?? null;
  }

  #catchUp(job: Job): void {
    const known = new Set(this.db.prepare("SELECT name FROM packs").pluck().all());
    for (const id of job.packs.ids().filter((it) => !known.has(it))) {
      try {
        this.add(
          id,
          Pack.with(job, id, (pack) => pack.entries()),
        );
      } catch (error) {
        if (!(error instanceof Damage)) throw error;
        job.report(error.message);
        this.add(id, []);
      }
    }
  }
}
