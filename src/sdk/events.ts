import { Code, ConnectError } from "@connectrpc/connect";
import { anyOf } from "../client/aborts.js";
import type { CallOptions, Connection } from "../client/connection.js";
import { CURSOR_HEADER } from "../core/cursor-header.js";
import { fromConnectError } from "../core/wire-errors.js";
import type { Event } from "../gen/barista/node/v1alpha1/node_pb.js";

export interface EventOptions extends CallOptions {
  /** An id or a name. The default is every instance. */
  instance?: string;
  /** First replays the events after this cursor, or with 0 all that the node has. The default is no replay. */
  fromCursor?: bigint;
}

/**
 * Events in order, also across a restart of the node. It throws rather than leave a gap. Leaving
 * the loop over them closes the subscription.
 */
export interface EventStream extends AsyncIterableIterator<Event>, AsyncDisposable {
  /** Ends the subscription, and with it the loop. */
  close(): void;
}

/** Resolves once the subscription is in place. */
export async function subscribe(
  connection: Connection,
  options: EventOptions,
): Promise<EventStream> {
  const left = new AbortController();
  const signal = anyOf(left.signal, options.signal);
  const outage = connection.newOutage(signal);
  let { instance: instanceId, fromCursor } = options;
  let onSubscribed = () => {};
  let wasSubscribed = false;
  const subscribed = new Promise<void>((resolve) => {
    onSubscribed = resolve;
  });

  function onHeader(header: Headers): void {
    fromCursor ||= BigInt(header.get(CURSOR_HEADER) ?? 0);
    wasSubscribed = true;
    outage.end();
    onSubscribed();
  }

  async function* untilCut(): AsyncGenerator<Event> {
    const request = { instanceId, fromCursor, fromOldest: fromCursor === 0n };
    for await (const event of connection.rpc.watchEvents(request, { signal, onHeader })) {
      fromCursor = event.cursor;
      // The name may have passed to another instance by the time of the next subscription.
      instanceId &&= event.instanceId;
      yield event;
    }
    throw new ConnectError("The node ended the event stream.", Code.Unavailable);
  }

  async function* follow(): AsyncGenerator<Event> {
    try {
      for (;;) {
        try {
          yield* untilCut();
        } catch (failure) {
          if (!wasSubscribed) throw failure;
          await outage.waitAfter(failure);
        }
      }
    } catch (caught) {
      if (!left.signal.aborted) throw fromConnectError(caught);
    }
  }

  // The headers are reported only to a reader, so the first read begins now.
  const events = follow();
  let first: Promise<IteratorResult<Event>> | undefined = events.next();
  await Promise.race([subscribed, first]);

  const subscription: EventStream = {
    async next() {
      if (left.signal.aborted) return { done: true, value: undefined };
      const next = first ?? events.next();
      first = undefined;
      return next;
    },
    async return() {
      left.abort();
      return { done: true, value: undefined };
    },
    [Symbol.asyncDispose]: async () => left.abort(),
    close: () => left.abort(),
    [Symbol.asyncIterator]: () => subscription,
  };
  return subscription;
}
