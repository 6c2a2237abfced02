import { once } from "node:events";
import { Worker } from "node:worker_threads";
import type Database from "better-sqlite3";
import { statementCache } from "./schema.js";

export type Value = string | number | bigint | Uint8Array | null;
export type Write = [sql: string, ...values: Value[]];

/** Applies one batch at a time, each as a transaction that is durable when its promise resolves. */
export interface Writer {
  apply(writes: Write[]): Promise<void>;
  /** Empties the write-ahead log, in which deleted secrets linger. */
  emptyLog(): Promise<void>;
  close(): Promise<void>;
}

export type WriterRequest = Write[] | "emptyLog" | "close";

export function directWriter(db: Database.Database): Writer {
  const prepare = statementCache(db);
  const transaction = db.transaction((writes: Write[]) => {
    for (const [sql, ...values] of writes) prepare(sql).run(...values);
  });
  return {
    apply: async (writes) => transaction(writes),
    emptyLog: async () => void db.pragma("wal_checkpoint(TRUNCATE)"),
    close: async () => void db.close(),
  };
}

/** Writes on a thread of its own, because one fsync can take most of a second. */
export function threadWriter(path: string): Writer {
  const thread = new Worker(new URL("./writer-thread.js", import.meta.url), { workerData: path });
  async function ask(request: WriterRequest): Promise<void> {
    thread.postMessage(request);
    const [failure] = await once(thread, request === "close" ? "exit" : "message");
    if (failure) throw new Error(`The journal could not be written: ${failure}`);
  }
  return { apply: ask, emptyLog: () => ask("emptyLog"), close: () => ask("close") };
}
