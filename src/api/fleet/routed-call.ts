// One call of Contract A, which may be tried on several nodes until one of them serves it.
import type { DescMethod, Message } from "@bufbuild/protobuf";
import { type CallOptions, type Client, Code, type HandlerContext } from "@connectrpc/connect";
import { CURSOR_HEADER } from "../../core/cursor-header.js";
import { BaristaError, messageOf } from "../../core/errors.js";
import { HOPS_HEADER, MAX_HOPS } from "../../core/peer-headers.js";
import { required } from "../../core/required.js";
import { fromConnectError, isFromNode } from "../../core/wire-errors.js";
import { nodeIdOf } from "../../fleet/members.js";
import { headersFor, type Peer } from "../../fleet/peers.js";
import type { Caller } from "../../gen/barista/journal/v1/journal_pb.js";
import { ErrorReason, type NodeAgent } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { ownKeyOf } from "../operations.js";
import { callerOfCall, clientIsWaiting, sendHeaders } from "../server.js";

type Input = Message | AsyncIterable<Message>;
type Replies = Promise<Message> | Message | AsyncIterable<Message>;
export type Handler = (input: Input, context: HandlerContext) => Replies;

export class RoutedCall {
  readonly caller: Caller;
  /** How many nodes have passed it on. */
  readonly hops: number;
  /** The request, or a stream's first frame. */
  request: Message | undefined;
  /** Once a reply or a second frame has passed, no other node can take the call. */
  hasBegun = false;
  #rest: AsyncIterator<Message> | undefined;

  private constructor(
    readonly method: DescMethod,
    readonly context: HandlerContext,
    private readonly local: Handler,
  ) {
    this.caller = required(context.values.get(callerOfCall), "a call's caller");
    this.hops = Number(context.requestHeader.get(HOPS_HEADER)) || 0;
  }

  static async of(
    method: DescMethod,
    input: Input,
    context: HandlerContext,
    local: Handler,
  ): Promise<RoutedCall> {
    const call = new RoutedCall(method, context, local);
    if (!(Symbol.asyncIterator in input)) call.request = input;
    else {
      call.#rest = input[Symbol.asyncIterator]();
      call.request = (await call.#rest.next()).value;
    }
    return call;
  }

  /** Its idempotency key, as the journal has it. */
  get key(): string {
    return ownKeyOf(this.caller, Reflect.get(this.request ?? {}, "idempotencyKey") ?? "");
  }

  here(): AsyncIterable<Message> {
    return this.#follow(() => this.local(this.#input(false), this.context));
  }

  async *on(peer: Peer, api: Client<typeof NodeAgent>): AsyncGenerator<Message> {
    const { context, method, caller, hops } = this;
    if (hops >= MAX_HOPS)
      throw new BaristaError(
        ErrorReason.FLEET_UNAVAILABLE,
        "The instance keeps moving. Try again.",
      );
    const onHeader = (headers: Headers) => {
      const cursor = headers.get(CURSOR_HEADER);
      if (cursor === null) return;
      context.responseHeader.set(CURSOR_HEADER, cursor);
      sendHeaders(context);
    };
    const left = new AbortController();
    const options = {
      headers: headersFor(caller, hops + 1),
      signal: AbortSignal.any([context.signal, left.signal]),
      onHeader,
    };
    const send = Reflect.get(api, method.localName) as (
      input: Input,
      options: CallOptions,
    ) => Replies;
    try {
      yield* this.#follow(() => send(this.#input(true), options));
    } catch (error) {
      context.signal.throwIfAborted();
      if (isFromNode(error)) throw fromConnectError(error);
      // Without a reason, this tells a client that a repeat may work, as when its own node restarts.
      const message = `The connection to the node ${nodeIdOf(peer.member)} broke (${messageOf(error)}). Check what the call has done.`;
      throw new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.Unavailable });
    } finally {
      left.abort();
    }
  }

  async *#follow(begin: () => Replies): AsyncGenerator<Message> {
    const replies = await begin();
    for await (const reply of Symbol.asyncIterator in replies ? replies : [replies]) {
      this.hasBegun = true;
      yield reply;
    }
  }

  #input(isPassedOn: boolean): Input {
    return this.#rest ? this.#frames(this.#rest, isPassedOn) : required(this.request, "a request");
  }

  async *#frames(rest: AsyncIterator<Message>, isPassedOn: boolean): AsyncGenerator<Message> {
    if (this.request) yield this.request;
    this.hasBegun = true;
    yield* { [Symbol.asyncIterator]: () => ({ next: () => rest.next() }) };
    // The peer would take the end of a cancelled upload for the end of its file.
    if (
      isPassedOn &&
      this.method.methodKind === "client_streaming" &&
      !(await clientIsWaiting(this.context))
    )
      throw new Error("The client has left.");
  }
}
