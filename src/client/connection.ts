import { type Client, createClient, type Transport } from "@connectrpc/connect";
import type { BaristaError } from "../core/errors.js";
import { fromConnectError } from "../core/wire-errors.js";
import { NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import { anyOf, canceled } from "./aborts.js";
import { Outage } from "./outage.js";

export interface CallOptions {
  /** Ends the call with a BaristaError whose code is `Canceled`. */
  signal?: AbortSignal;
}

export interface QueueOptions {
  /**
   * How long an operation waits for others on its instance, such as the TTL's pause. The default is
   * 300 s, and 0 fails at once.
   */
  busyTimeoutMs?: number;
  /**
   * Makes an operation fail unless the instance is in the state that it starts from. By default,
   * pausing a paused instance succeeds, and stopping one resumes it first.
   */
  strictStates?: boolean;
}

/**
 * A client's link to one node. Use this class as it is over the node's in-process transport, which
 * cannot break. `RemoteConnection` adds what a socket needs.
 */
export class Connection {
  /** The node's API. Every call, and every stream, fails with a BaristaError. */
  readonly rpc: Client<typeof NodeAgent>;
  /** How long a call waits for a node that is restarting. */
  readonly retryTimeoutMs: number = 0;
  /** Until it has, a node that is unreachable more likely means a wrong address than a restart. */
  hasNodeAnswered = false;
  /** Whether the node is reached over TCP, and so does not read this machine's files. */
  readonly isOverTcp: boolean = false;
  /** Keeps the ids that two projects derive from one idempotency key apart. */
  readonly idSalt: string = "";
  #closing = new AbortController();

  constructor(
    transport: Transport,
    readonly queueing: QueueOptions = {},
  ) {
    this.rpc = createClient(NodeAgent, {
      unary: (method, signal, ...rest) =>
        transport.unary(method, signal, ...rest).catch(this.#rethrower(signal)),

      stream: async (method, signal, ...rest) => {
        const rethrow = this.#rethrower(signal);
        const response = await transport.stream(method, signal, ...rest).catch(rethrow);
        const replies = response.message[Symbol.asyncIterator]();
        const next = () => replies.next().catch(rethrow);
        return { ...response, message: { [Symbol.asyncIterator]: () => ({ next }) } };
      },
    });
  }

  /** Aborted by the next `close`, so that a call does not mistake that for an outage and retry. */
  get closed(): AbortSignal {
    return this.#closing.signal;
  }

  close(): void {
    this.#closing.abort(new Error("The client was closed."));
    this.#closing = new AbortController();
  }

  /** Paces the retries of a call that should outlast a restart of the node, but not a `close`. */
  newOutage(signal: AbortSignal | undefined): Outage {
    return new Outage(this.retryTimeoutMs, [this.closed, signal]);
  }

  /** The replies of a streaming call. Leaving the loop over them ends the call. */
  async *stream<T>(
    stop: AbortSignal | undefined,
    open: (call: CallOptions) => AsyncIterable<T>,
  ): AsyncGenerator<T> {
    const left = new AbortController();
    try {
      yield* open({ signal: anyOf(left.signal, stop) });
    } finally {
      left.abort();
    }
  }

  /** The error for a failure that the client did not cause by aborting. */
  protected explain(failure: unknown): BaristaError {
    return fromConnectError(failure);
  }

  /** Connect reports an aborted call with one of several codes, so the signals decide instead. */
  #rethrower(signal: AbortSignal | undefined) {
    const stops = [signal, this.closed];
    return (failure: unknown): never => {
      const stop = stops.find((it) => it?.aborted);
      throw stop ? canceled(stop) : this.explain(failure);
    };
  }
}
