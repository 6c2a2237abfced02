import { type EventEmitter, setMaxListeners } from "node:events";
import { setTimeout } from "node:timers/promises";
import { Code, ConnectError, type Interceptor } from "@connectrpc/connect";
import { NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import { Health } from "../gen/grpc/health/v1/health_pb.js";

/** How long the last statuses may take to leave. A client that does not read gets none. */
const FLUSH_MS = 1000;

/** A client whose operation was accepted can follow it to its end. */
const SERVED_TO_THE_END: unknown[] = [
  NodeAgent.method.getOperation,
  NodeAgent.method.watchOperation,
  Health.method.check,
];

/** The status of every call that the node's stop refuses or ends, and the reason on its signal. */
export const NODE_STOPPING = new ConnectError(
  "The node is stopping, and its instances run on. Try again when it is back.",
  Code.Unavailable,
);

/** Stops the API in two stages: it takes no more work, and later it ends the calls still open. */
export class Shutdown {
  readonly #begun = new AbortController();
  readonly #ended = new AbortController();
  readonly #open = new Set<EventEmitter>();
  readonly begun: AbortSignal = this.#begun.signal;
  readonly ended: AbortSignal = this.#ended.signal;

  constructor() {
    // Every open call is a listener.
    setMaxListeners(0, this.begun, this.ended);
  }

  readonly refuseNewWork: Interceptor = (next) => (request) => {
    if (this.begun.aborted && !SERVED_TO_THE_END.includes(request.method)) throw NODE_STOPPING;
    return next(request);
  };

  /** Has `end` wait until this connection or response has closed. */
  awaitClose(open: EventEmitter): void {
    this.#open.add(open.once("close", () => this.#open.delete(open)));
  }

  begin(): void {
    this.#begun.abort(NODE_STOPPING);
  }

  async end(): Promise<void> {
    const closed = [...this.#open].map((open) => new Promise((done) => open.once("close", done)));
    this.#ended.abort(NODE_STOPPING);
    await Promise.race([Promise.all(closed), setTimeout(FLUSH_MS)]);
  }
}
