import { EventEmitter } from "node:events";
import type Database from "better-sqlite3";
import pLimit from "p-limit";
import type { Clock } from "../core/clock.js";
import { BaristaError } from "../core/errors.js";
import {
  ErrorReason,
  type Event,
  EventType,
  type Operation,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { Queries } from "./queries.js";
import type { InstanceRecord } from "./records.js";
import type { Scope } from "./rows.js";
import { openDatabase } from "./schema.js";
import { Transaction } from "./transaction.js";
import { threadWriter, type Write, type Writer } from "./writer.js";

/** A guest that fills the disk may take the room that was just made. */
const MAX_ATTEMPTS = 8;

/** All that a node knows. It announces each change once that is durable, in order. */
export class Journal extends EventEmitter<{
  instance: [InstanceRecord];
  operation: [Operation];
  event: [Event];
}> {
  readonly read: Queries;
  readonly #inTurn = pLimit(1);
  #writing: Transaction | undefined;

  constructor(
    private readonly db: Database.Database,
    private readonly writer: Writer,
    private readonly clock: Clock,
    /** Frees a little disk space, and says whether it could. */
    private readonly makeRoom: () => Promise<boolean> = async () => false,
  ) {
    super();
    // Every client that watches is a listener.
    this.setMaxListeners(0);
    this.read = new Queries(db);
  }

  static open(path: string, clock: Clock, makeRoom: () => Promise<boolean>): Journal {
    return new Journal(openDatabase(path), threadWriter(path), clock, makeRoom);
  }

  /** The same journal, but its reads, also those of its transactions, see only what the scope does. */
  within(scope: Scope): Journal {
    const read = this.read.within(scope);
    const scoped: Partial<Journal> = {
      read,
      commit: (change) => this.commit(change, read),
      rehearse: (change) => this.rehearse(change, read),
    };
    return new Proxy(this, {
      get(journal, name) {
        const member = Reflect.get(scoped, name) ?? Reflect.get(journal, name);
        return typeof member === "function" ? member.bind(journal) : member;
      },
    });
  }

  /**
   * Runs `change` alone and stores what it collected. If it throws, nothing is stored.
   * A write that fails is a BaristaError.
   */
  commit<T>(change: (tx: Transaction) => T, read = this.read): Promise<T> {
    return this.#inTurn(async () => {
      const tx = new Transaction(read, this.clock.now());
      const result = change(tx);
      const writes = tx.writes();
      this.#writing = tx;
      try {
        if (writes.length > 0) await this.#write(writes);
      } finally {
        this.#writing = undefined;
      }
      for (const record of tx.instances) this.emit("instance", record);
      for (const operation of tx.operations) this.emit("operation", operation);
      for (const event of tx.events) this.emit("event", event);
      return result;
    });
  }

  /** Reports a shortfall that belongs to no operation. */
  degrade(instanceId: string, message: string): Promise<void> {
    return this.commit((tx) => tx.emit({ type: EventType.DEGRADATION, instanceId, message }));
  }

  /** Whether a change to the instance has been decided, and is not yet announced. */
  isWriting(instanceId: string): boolean {
    return this.#writing?.edits(instanceId) ?? false;
  }

  /** Runs `change` on what is committed now, and stores nothing. */
  rehearse<T>(change: (tx: Transaction) => T, read = this.read): T {
    // The writer's thread may commit meanwhile, and `change` must not see that from halfway on.
    return this.db.transaction(() => change(new Transaction(read, this.clock.now())))();
  }

  /** Leaves no trace on disk of what has been deleted or overwritten. */
  eraseDeleted(): Promise<void> {
    return this.#inTurn(() => this.writer.emptyLog());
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

  async #write(writes: Write[]): Promise<void> {
    for (let attempt = 1; ; attempt++) {
      try {
        return await this.writer.apply(writes);
      } catch (caught) {
        const error = BaristaError.from(caught);
        const mayRetry = error.reason === ErrorReason.RESOURCES_EXHAUSTED && attempt < MAX_ATTEMPTS;
        if (!mayRetry || !(await this.makeRoom())) throw error;
      }
    }
  }
}
