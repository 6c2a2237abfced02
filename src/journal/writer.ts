import { once } from "node:events";
import { Worker } from "node:worker_threads";
import type Database from "better-sqlite3";
import { statementCache } from "./schema.js";

export type Value = string | number | bigint | Uint8Array | null;
export type Write = [sql: string, ...values: Value[]];

/** Applies one batch at a time, each as a transaction that is durable when its promise resolves. */
export interface Writer {
  apply(writes: Write[]): Promise<void>;
  close(): Promise<void>;
}

export function directWriter(db: Database.Database): Writer {
  const prepare = statementCache(db);
  const transaction = db.transaction((writes: Write[]) => {
    for (const [sql, ...values] of writes) prepare(sql).run(...values);
  });
  return {
    apply: async (writes) => transaction(writes),
    close: async () => void db.close(),
  };
}

/** Writes on a thread of its own, because one fsync can take most of a second. */
export function threadWriter(path: string): Writer {
  const thread = new Worker(new URL("./writer-thread.js", import.meta.url), { workerData: path });
  return {
    async apply(writes) {
      thread.postMessage(writes);
      const [failure] = await once(thread, "message");
      if (failure) throw new Error(`The journal could not be written: ${failure}`);
    },
    async close() {
      thread.postMessage(null);
      await once(thread, "exit");
    },
  };
}
