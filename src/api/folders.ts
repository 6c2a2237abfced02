import { Code } from "@connectrpc/connect";
import { quoteGuest } from "../channel/guest-errors.js";
import { BaristaError } from "../core/errors.js";
import type {
  GetUserRequest,
  ListDirectoryRequest,
  MakeDirectoryRequest,
  MakeSymlinkRequest,
  MovePathRequest,
  RemovePathRequest,
  WatchPathRequest,
} from "../gen/barista/node/v1alpha1/folders_pb.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Reach } from "./guest-access.js";
import { checkedChange, checkedEntry } from "./guest-paths.js";
import { askGuest, Transfer } from "./transfer.js";

/** A guest removes 2,000 entries in each, and could ask for more of them for ever. */
const MAX_REMOVAL_ROUNDS = 5000;

interface Call {
  signal: AbortSignal;
}

/** Passes calls on folders and paths on to a guest, and checks each of its replies. */
export function folderCalls(reach: Reach) {
  return {
    listDirectory: (request: ListDirectoryRequest, { signal }: Call) =>
      list(reach, request, signal),
    watchPath: (request: WatchPathRequest, { signal }: Call) => watch(reach, request, signal),
    removePath: (request: RemovePathRequest, { signal }: Call) => remove(reach, request, signal),

    async makeDirectory(
      { instanceId, path, mode, parents, user }: MakeDirectoryRequest,
      { signal }: Call,
    ) {
      const channel = await reach(instanceId, "make a folder in", signal);
      return askGuest(channel, signal, (options) =>
        channel.client.makeDirectory({ path, mode, parents, user }, options),
      );
    },

    async makeSymlink({ instanceId, path, target, replace }: MakeSymlinkRequest, { signal }: Call) {
      const channel = await reach(instanceId, "make a symlink in", signal);
      return askGuest(channel, signal, (options) =>
        channel.client.makeSymlink({ path, target, replace }, options),
      );
    },

    async getUser({ instanceId, user, fallback }: GetUserRequest, { signal }: Call) {
      const channel = await reach(instanceId, "look up a user in", signal);
      const found = await askGuest(channel, signal, (options) =>
        channel.client.getUser({ user, fallback }, options),
      );
      return {
        user: quoteGuest(found.user),
        name: quoteGuest(found.name),
        home: quoteGuest(found.home),
      };
    },

    async movePath({ instanceId, source, destination }: MovePathRequest, { signal }: Call) {
      const channel = await reach(instanceId, "move a path in", signal);
      return askGuest(channel, signal, (options) =>
        channel.client.movePath({ source, destination }, options),
      );
    },
  };
}

async function* list(reach: Reach, request: ListDirectoryRequest, clientGone: AbortSignal) {
  const { instanceId, path, itself, withAttributes } = request;
  const depth = itself ? 0 : Math.max(1, request.depth);
  const channel = await reach(instanceId, "list a folder of", clientGone);
  const transfer = new Transfer(clientGone);
  let count = 0;
  try {
    transfer.waitForGuest();
    const replies = channel.client.listDirectory(
      { path, depth, itself, withAttributes },
      { signal: transfer.signal },
    );
    for await (const { entries } of replies) {
      transfer.stopWaiting();
      count += entries.length;
      if (entries.length === 0) throw new Error("it sent an empty message");
      if (itself && count > 1) throw new Error("it sent more than was asked for");
      yield { entries: entries.map((entry) => checkedEntry(path, depth, entry)) };
      transfer.waitForGuest();
    }
    if (itself && count === 0) throw new Error("it sent no entry");
  } catch (error) {
    throw transfer.failure(channel, error);
  } finally {
    transfer.end();
  }
}

async function* watch(reach: Reach, request: WatchPathRequest, clientGone: AbortSignal) {
  const { instanceId, path, recursive } = request;
  const depth = recursive ? Infinity : 1;
  // A forgotten watch must not keep its instance awake, so only setting it up counts as use.
  const inPlace = new AbortController();
  const inUseUntil = AbortSignal.any([clientGone, inPlace.signal]);
  const channel = await reach(instanceId, "watch a folder of", inUseUntil);
  const transfer = new Transfer(clientGone);
  try {
    transfer.waitForGuest();
    const replies = channel.client.watchPath({ path, recursive }, { signal: transfer.signal });
    for await (const { changes } of replies) {
      transfer.stopWaiting();
      const isFirst = !inUseUntil.aborted;
      if (isFirst !== (changes.length === 0)) throw new Error("it sent a message out of turn");
      inPlace.abort();
      yield { changes: changes.map((change) => checkedChange(path, depth, change)) };
    }
    throw new Error("it ended the watch");
  } catch (error) {
    throw transfer.failure(channel, error);
  } finally {
    transfer.end();
  }
}

async function remove(reach: Reach, request: RemovePathRequest, signal: AbortSignal) {
  const { instanceId, path, recursive } = request;
  const channel = await reach(instanceId, "remove a path in", signal);
  for (let round = 0; round < MAX_REMOVAL_ROUNDS; round++) {
    const { removed, unfinished } = await askGuest(channel, signal, (options) =>
      channel.client.removePath({ path, recursive }, options),
    );
    if (!unfinished) return { removed: removed || round > 0 };
  }
  const message = `"${path}" is not empty after ten million removals. Stop what fills it, and remove it again.`;
  throw new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.ResourceExhausted });
}
