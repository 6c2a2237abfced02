import { create, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { notFound } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import { ChangeSchema, type WatchResponseSchema } from "../../gen/e2b/filesystem_pb.js";
import { refusal } from "../errors.js";

const MAX_PER_SANDBOX = 64;
const MAX_UNREAD_BYTES = 1 << 20;
/** Watchers outlive their sandboxes, so each gets far less once they all have this much. */
const MAX_NODE_BYTES = 64 << 20;
/** What an event takes besides its paths. */
const EVENT_BYTES = 64;
/** A client that has died removes no watcher. */
const UNPOLLED_MS = 3_600_000;

export type WatchReply = MessageInitShape<typeof WatchResponseSchema>;

interface Watcher {
  sandboxId: string;
  events: MessageInitShape<typeof ChangeSchema>[];
  unreadBytes: number;
  /** Why the watch has ended. The client gets it once it has had the events. */
  failure?: unknown;
  stop: AbortController;
  expiry: NodeJS.Timeout;
}

/** Holds the events of watches for the clients that poll. */
export class Watchers {
  readonly #all = new Map<string, Watcher>();
  readonly #unread = { bytes: 0 };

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
    const watcher: Watcher = { sandboxId, events: [], unreadBytes: 0, stop, expiry };
    this.#all.set(id, watcher);
    const replies = watch(AbortSignal.any([stop.signal, this.shutdown]));
    await replies.next().catch((error) => {
      this.remove(sandboxId, id);
      throw error;
    });
    collect(replies, watcher, this.#unread).catch((error) => {
      watcher.failure = error;
      stop.abort();
    });
    return id;
  }

  take(sandboxId: string, id: string): Watcher["events"] {
    const watcher = this.#get(sandboxId, id);
    const { events, failure, expiry } = watcher;
    this.#unread.bytes -= watcher.unreadBytes;
    watcher.unreadBytes = 0;
    expiry.refresh();
    if (events.length === 0 && failure) throw failure;
    return events.splice(0);
  }

  remove(sandboxId: string, id: string): void {
    const { stop, expiry, unreadBytes } = this.#get(sandboxId, id);
    this.#unread.bytes -= unreadBytes;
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

async function collect(
  replies: AsyncGenerator<WatchReply>,
  watcher: Watcher,
  all: { bytes: number },
): Promise<void> {
  for await (const { event } of replies) {
    if (watcher.stop.signal.aborted) return;
    if (event?.case !== "filesystem") continue;
    watcher.events.push(event.value);
    const bytes = EVENT_BYTES + toBinary(ChangeSchema, create(ChangeSchema, event.value)).length;
    watcher.unreadBytes += bytes;
    all.bytes += bytes;
    const mostBytes = all.bytes < MAX_NODE_BYTES ? MAX_UNREAD_BYTES : MAX_UNREAD_BYTES / 64;
    if (watcher.unreadBytes < mostBytes) continue;
    throw refusal(
      Code.DataLoss,
      `${watcher.events.length} events were not fetched, and later ones are lost. Watch the folder again.`,
    );
  }
}
