import { anyOf } from "../../client/aborts.js";
import type { CallOptions, Connection } from "../../client/connection.js";
import type { PathChange, PathEntry } from "../../gen/barista/node/v1alpha1/folders_pb.js";
import { wholeNumber } from "../whole-number.js";
import type { GuestFile } from "./content.js";

const ALL_LEVELS = 2 ** 32 - 1;

export interface ListFolderOptions extends CallOptions {
  /** How many levels to list. The default is 1, and `Infinity` lists them all. */
  depth?: number;
}

export interface WatchPathOptions extends CallOptions {
  /** Also watches the folders below, including those that come later. */
  recursive?: boolean;
}

/** The changes in a folder. Leaving the loop over them closes the watch. */
export interface PathWatch extends AsyncIterable<PathChange>, AsyncDisposable {
  /** Ends the watch, and with it the loop. */
  close(): void;
}

export async function* listEntries(
  connection: Connection,
  folder: GuestFile & { itself?: boolean },
  options: ListFolderOptions,
): AsyncGenerator<PathEntry> {
  const depth = options.depth === Infinity ? ALL_LEVELS : wholeNumber("depth", options.depth);
  const replies = connection.stream(options.signal, (call) =>
    connection.rpc.listDirectory({ ...folder, depth, allowStopped: true }, call),
  );
  for await (const { entries } of replies) yield* entries;
}

export async function watchPath(
  connection: Connection,
  folder: GuestFile,
  { recursive, ...options }: WatchPathOptions,
): Promise<PathWatch> {
  const closed = new AbortController();
  const signal = anyOf(closed.signal, options.signal);
  const stream = connection.rpc.watchPath({ ...folder, recursive }, { signal });
  const replies = stream[Symbol.asyncIterator]();
  await replies.next();
  return {
    close: () => closed.abort(),
    [Symbol.asyncDispose]: async () => closed.abort(),
    async *[Symbol.asyncIterator]() {
      try {
        for (let reply = await replies.next(); !reply.done; reply = await replies.next()) {
          yield* reply.value.changes;
        }
      } catch (caught) {
        if (!closed.signal.aborted) throw caught;
      } finally {
        closed.abort();
      }
    },
  };
}
