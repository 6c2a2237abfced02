import type { MessageInitShape } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { notFound } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import type { ChangeSchema, WatchResponseSchema } from "../../gen/e2b/filesystem_pb.js";
import { refusal } from "../errors.js";

const MAX_PER_SANDBOX = 64;
const MAX_EVENTS = 10_000;
/** A client that has died removes no watcher. */
const UNPOLLED_MS = 3_600_000;

export type WatchReply = MessageInitShape<typeof WatchResponseSchema>;

interface Watcher {
  sandboxId: string;
  events: MessageInitShape<typeof ChangeSchema>[];
  /** Why the watch has ended. The client gets it once it has had the events. */
  failure?: unknown;
  stop: AbortController;
  expiry: NodeJS.Timeout;
}

/** Holds the events of watches for the clients that poll. */
export class Watchers {
  readonly #all = new Map<string, Watcher>();

  constructor(private readonly shutdown: AbortSignal) {}

  /** Gives the watcher's id once the watch is in place. */
  async add(
    sandboxId: string,
    watch: (signal: AbortSignal) => AsyncGenerator<WatchReply>,
  ): Promise<string> {
    if (
      [...this.#all.values()].filter((it) => it.sandboxId === sandboxId).length >= MAX_PER_SANDBOX
    )
      throw refusal(
        Code.FailedPrecondition,
        `A sandbox has at most ${MAX_PER_SANDBOX} watchers. Stop one.`,
      );
    const [id, stop] = [newId(), new AbortController()];
    const expiry = setTimeout(() => this.remove(sandboxId, id), UNPOLLED_MS).unref();
    const watcher: Watcher = { sandboxId, events: [], stop, expiry };
    this.#all.set(id, watcher);
    const replies = watch(AbortSignal.any([stop.signal, this.shutdown]));
    await replies.next().catch((error) => {
      this.remove(sandboxId, id);
      throw error;
    });
    collect(replies, watcher).catch((error) => {
      watcher.failure = error;
      stop.abort();
    });
    return id;
  }

  take(sandboxId: string, id: string): Watcher["events"] {
    const { events, failure, expiry } = this.#get(sandboxId, id);
    expiry.refresh();
    if (events.length === 0 && failure) throw failure;
    return events.splice(0);
  }

  remove(sandboxId: string, id: string): void {
    const { stop, expiry } = this.#get(sandboxId, id);
    clearTimeout(expiry);
    stop.abort();
    this.#all.delete(id);
  }

  #get(sandboxId: string, id: string): Watcher {
    const watcher = this.#all.get(id);
    if (watcher?.sandboxId === sandboxId) return watcher;
    throw notFound(`There is no watcher "${id}". Watch the folder again.`);
  }
}

async function collect(replies: AsyncGenerator<WatchReply>, { events }: Watcher): Promise<void> {
  for await (const { event } of replies) {
    if (event?.case !== "filesystem" || events.push(event.value) < MAX_EVENTS) continue;
    throw refusal(
      Code.DataLoss,
      `${MAX_EVENTS} events were not fetched, and later ones are lost. Watch the folder again.`,
    );
  }
}
