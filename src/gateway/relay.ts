// Passes a request to the gateway of the node that has its instance. That one checks its token.
import { Agent, type IncomingMessage, type ServerResponse } from "node:http";
import { connect } from "node:http2";
import type { TLSSocket } from "node:tls";
import { BaristaError } from "../core/errors.js";
import { MAX_HEADER_BYTES } from "../core/http-headers.js";
import { SESSION_MEMORY_MB } from "../core/http2.js";
import { HOPS_HEADER, LOOPBACK_HEADER, MAX_HOPS } from "../core/peer-headers.js";
import type { Fleet } from "../fleet/fleet.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { WHOLE_NODE } from "../journal/rows.js";
import { forward, wantsHttp2 } from "./forward.js";
import { forwardHttp2 } from "./forward-http2.js";
import { Refusal } from "./refusal.js";
import { comesFromLoopback, comesFromPeer } from "./tokens.js";

export interface Relayed {
  request: IncomingMessage;
  response: ServerResponse;
  isUpgrade: boolean;
  cookie?: string;
}

export class Relay {
  constructor(
    readonly fleet: Fleet,
    private readonly listensOnLoopback: boolean,
  ) {}

  /** Gives false if no other node has the instance. */
  async pass(call: Relayed, instance: string): Promise<boolean> {
    const { request, response } = call;
    const left = new AbortController();
    response.once("close", () => response.writableFinished || left.abort());
    const isHttp2 = wantsHttp2(request);
    // Each request has a connection of its own, so that it is held, unread, until its node answers.
    const socket = await this.fleet
      .patiently(left.signal, async () =>
        (await this.fleet.locate(WHOLE_NODE, instance, left.signal))?.dial(
          isHttp2 ? "gateway-2" : "gateway-1",
        ),
      )
      .catch((error) => Promise.reject(refusalFor(error)));
    if (!socket) return false;
    socket.on("error", () => {});
    try {
      this.#mark(request);
      const exchange = { ...call, signal: left.signal, onEndless() {}, onInput() {} };
      if (isHttp2) await overHttp2(socket, (session) => forwardHttp2(exchange, session));
      else
        await forward(exchange, Object.assign(new Agent(), { createConnection: () => socket }), 0);
      return true;
    } catch (cause) {
      throw new Refusal(502, "The node that has the instance broke the request off.", { cause });
    } finally {
      socket.destroySoon();
    }
  }

  #mark(request: IncomingMessage): void {
    const { headers } = request;
    const hops = comesFromPeer(request) ? Number(headers[HOPS_HEADER]) : 0;
    if (hops >= MAX_HOPS) throw new Error("The instance keeps moving.");
    const isTrusted = comesFromLoopback(request, this.listensOnLoopback);
    Object.assign(headers, {
      [HOPS_HEADER]: String(hops + 1),
      [LOOPBACK_HEADER]: isTrusted ? "yes" : "no",
    });
  }
}

async function overHttp2(
  socket: TLSSocket,
  work: (session: ReturnType<typeof connect>) => Promise<void>,
): Promise<void> {
  const settings = { maxHeaderListSize: MAX_HEADER_BYTES };
  const session = connect("http://peer", {
    createConnection: () => socket,
    settings,
    maxSessionMemory: SESSION_MEMORY_MB,
  });
  await work(session.on("error", () => {})).finally(() => session.close());
}

/** The client has shown no token yet, so it learns nothing of the fleet. */
function refusalFor(cause: unknown): Refusal {
  const isHeld = BaristaError.from(cause).reason === ErrorReason.INSTANCE_HELD;
  const message = isHeld
    ? 'The instance is held until "barista recover".'
    : 'The instance cannot be reached now. "barista get" says why.';
  return new Refusal(503, message, { cause });
}
