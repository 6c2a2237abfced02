import { type CallOptions, Code, type ServiceImpl } from "@connectrpc/connect";
import type { GuestClient } from "../channel/guest-channel.js";
import { quoteGuest } from "../channel/guest-errors.js";
import { BaristaError } from "../core/errors.js";
import { ErrorReason, type NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Reach } from "./guest-access.js";
import { checkedChange, checkedEntry } from "./guest-replies.js";
import { askGuest, streamFromGuest } from "./transfer.js";

/** A guest removes 2,000 entries in each round, and could ask for more rounds for ever. */
const MAX_REMOVAL_ROUNDS = 5000;

/** Passes calls on folders and paths on to a guest, and checks each of its replies. */
export function folderCalls(reach: Reach) {
  return {
    async *listDirectory(
      { instanceId, allowStopped, path, depth: levels, itself, withAttributes },
      { signal },
    ) {
      const depth = itself ? 0 : Math.max(1, levels);
      const request = { path, depth, itself, withAttributes };
      const channel = await reach(instanceId, "list a folder of", signal, { allowStopped });
      yield* streamFromGuest(channel, signal, async function* (guest, options) {
        let count = 0;
        for await (const { entries } of guest.listDirectory(request, options)) {
          count += entries.length;
          if (entries.length === 0) throw new Error("it sent an empty message");
          if (itself && count > 1) throw new Error("it sent more than was asked for");
          yield { entries: entries.map((entry) => checkedEntry(path, depth, entry)) };
        }
        if (itself && count === 0) throw new Error("it sent no entry");
      });
    },

    async *watchPath({ instanceId, path, recursive }, { signal }) {
      const depth = recursive ? Infinity : 1;
      // A forgotten watch must not keep its instance awake, so only setting it up counts as use.
      const inPlace = new AbortController();
      const inUseUntil = AbortSignal.any([signal, inPlace.signal]);
      const channel = await reach(instanceId, "watch a folder of", inUseUntil);
      async function* watch(guest: GuestClient, options: CallOptions) {
        for await (const { changes } of guest.watchPath({ path, recursive }, options)) {
          const isFirst = !inUseUntil.aborted;
          if (isFirst !== (changes.length === 0)) throw new Error("it sent a message out of turn");
          inPlace.abort();
          yield { changes: changes.map((change) => checkedChange(path, depth, change)) };
        }
        throw new Error("it ended the watch");
      }
      yield* streamFromGuest(channel, signal, watch, { mayFallSilent: true });
    },

    async removePath({ instanceId, path, recursive }, { signal }) {
      const channel = await reach(instanceId, "remove a path in", signal);
      for (let round = 0; round < MAX_REMOVAL_ROUNDS; round++) {
        const { removed, unfinished } = await askGuest(channel, signal, (guest, options) =>
          guest.removePath({ path, recursive }, options),
        );
        if (!unfinished) return { removed: removed || round > 0 };
      }
      const message = `"${path}" is not empty after ten million removals. Stop what fills it, and remove it again.`;
      throw new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.ResourceExhausted });
    },

    async makeDirectory({ instanceId, path, mode, parents, user }, { signal }) {
      const channel = await reach(instanceId, "make a folder in", signal);
      return askGuest(channel, signal, (guest, options) =>
        guest.makeDirectory({ path, mode, parents, user }, options),
      );
    },

    async makeSymlink({ instanceId, path, target, replace }, { signal }) {
      const channel = await reach(instanceId, "make a symlink in", signal);
      return askGuest(channel, signal, (guest, options) =>
        guest.makeSymlink({ path, target, replace }, options),
      );
    },

    async movePath({ instanceId, source, destination }, { signal }) {
      const channel = await reach(instanceId, "move a path in", signal);
      return askGuest(channel, signal, (guest, options) =>
        guest.movePath({ source, destination }, options),
      );
    },

    async changePath({ instanceId, path, mode, uid, gid }, { signal }) {
      const channel = await reach(instanceId, "change a path in", signal);
      return askGuest(channel, signal, (guest, options) =>
        guest.changePath({ path, mode, uid, gid }, options),
      );
    },

    async getUser({ instanceId, user: asked, fallback }, { signal }) {
      const channel = await reach(instanceId, "look up a user in", signal);
      const { user, name, home } = await askGuest(channel, signal, (guest, options) =>
        guest.getUser({ user: asked, fallback }, options),
      );
      return { user: quoteGuest(user), name: quoteGuest(name), home: quoteGuest(home) };
    },
  } satisfies Partial<ServiceImpl<typeof NodeAgent>>;
}
