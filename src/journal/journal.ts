import { EventEmitter } from "node:events";
import type Database from "better-sqlite3";
import pLimit from "p-limit";
import type { Clock } from "../core/clock.js";
import { BaristaError } from "../core/errors.js";
import type { Event, Operation } from "../gen/barista/node/v1alpha1/node_pb.js";
import { Queries } from "./queries.js";
import { openDatabase } from "./schema.js";
import { Transaction } from "./transaction.js";
import { threadWriter, type Writer } from "./writer.js";

/** All that a node knows. It announces each event and operation once that is durable, in order. */
export class Journal extends EventEmitter<{ event: [Event]; operation: [Operation] }> {
  readonly read: Queries;
  readonly #inTurn = pLimit(1);

  constructor(
    private readonly db: Database.Database,
    private readonly writer: Writer,
    private readonly clock: Clock,
  ) {
    super();
    // Every client that watches is a listener.
    this.setMaxListeners(0);
    this.read = new Queries(db);
  }

  static open(path: string, clock: Clock): Journal {
    return new Journal(openDatabase(path), threadWriter(path), clock);
  }

  /**
   * Runs `change` alone and stores what it collected. If it throws, nothing is stored.
   * A write that fails is a BaristaError.
   */
  commit<T>(change: (tx: Transaction) => T): Promise<T> {
    return this.#inTurn(async () => {
      const tx = new Transaction(this.read, this.clock.now());
      const result = change(tx);
      const writes = tx.writes();
      if (writes.length > 0) {
        await this.writer.apply(writes).catch((error) => Promise.reject(BaristaError.from(error)));
      }
      for (const operation of tx.operations) this.emit("operation", operation);
      for (const event of tx.events) this.emit("event", event);
      return result;
    });
  }

  /** A value that is made once for the life of the data directory. */
  async settled(name: string, make: () => string | Promise<string>): Promise<string> {
    const known = this.read.setting(name);
    if (known !== undefined) return known;
    const value = await make();
    await this.commit((tx) => tx.putSetting(name, value));
    return value;
  }

  /** Waits for the commit in progress. Later ones never finish, exactly as if the node had died. */
  close(): Promise<void> {
    return new Promise((resolve, reject) => {
      void this.#inTurn(() => {
        this.db.close();
        this.writer.close().then(resolve, reject);
        return new Promise(() => {});
      });
    });
  }
}
