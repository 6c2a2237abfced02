import {
  createServer,
  type IncomingMessage,
  type RequestListener,
  ServerResponse,
} from "node:http";
import type { Socket } from "node:net";
import { hasBody, headOf, MAX_HEADER_BYTES, pairsOf } from "../core/http-headers.js";
import { sendText } from "../core/send-text.js";
import { NODE_STOPPING, type Shutdown } from "../core/shutdown.js";
import type { Endpoints } from "./endpoints.js";
import type { Gateway } from "./gateway.js";

/** Longer than clients keep an idle connection, so that it is they who close it. */
const KEEP_ALIVE_MS = 120_000;
const HEADERS_TIMEOUT_MS = 60_000;
/** Node.js reads pipelined requests without limit while no answer is being written. */
const MAX_PIPELINED = 128;

export interface GatewayRoutes {
  gateway: Gateway;
  /** The port of an instance that a request is for, if it is for one. */
  targetOf: Endpoints["targetOf"];
  /** Serves every other request. */
  fallback: RequestListener;
}

/** Serves HTTP/1.1 and its upgrades on the connections that it is given. */
export function gatewayHandler({ gateway, targetOf, fallback }: GatewayRoutes, shutdown: Shutdown) {
  const pipelined = new WeakMap<Socket, number>();

  /** Holds a pipelined request until it has the socket. Before that, it would not see its client leave. */
  function awaitTurn(request: IncomingMessage, response: ServerResponse): void {
    const { socket } = request;
    const waiting = () => pipelined.get(socket) ?? 0;
    pipelined.set(socket, waiting() + 1);
    if (waiting() > MAX_PIPELINED) socket.destroy();
    response.once("socket", () => {
      pipelined.set(socket, waiting() - 1);
      queueMicrotask(() => handle(request, response));
    });
  }

  function handle(request: IncomingMessage, response: ServerResponse, isUpgrade = false): void {
    if (!response.socket) {
      awaitTurn(request, response);
      return;
    }
    if (shutdown.begun.aborted) {
      sendText(response, 503, `${NODE_STOPPING.rawMessage}\n`, { connection: "close" });
      return;
    }
    if (!isUpgrade) shutdown.awaitClose(response);
    const target = targetOf(request.headers.host);
    if (target) void gateway.serve({ request, response, target, isUpgrade });
    else fallback(request, response);
  }

  const server = createServer(
    {
      // A request may be held for a wake, and its body may take any time.
      requestTimeout: 0,
      headersTimeout: HEADERS_TIMEOUT_MS,
      keepAliveTimeout: KEEP_ALIVE_MS,
      maxHeaderSize: MAX_HEADER_BYTES,
    },
    handle,
  );

  server.on("upgrade", (request: IncomingMessage, socket: Socket, head: Buffer) => {
    socket.on("error", () => {}).unshift(head);
    const response = new ServerResponse(request);
    try {
      response.assignSocket(socket);
    } catch {
      // The connection cannot be handed over while it still owes an answer.
      return void socket.destroy();
    }
    if (hasBody(request) || /h2c/i.test(request.headers.upgrade ?? "")) {
      // Some clients offer HTTP/2 with every request. It is declined by reading the request again.
      response.detachSocket(socket);
      const pairs = pairsOf(request).filter(([name]) => !/^(upgrade|connection)$/i.test(name));
      const line = `${request.method} ${request.url} HTTP/1.1`;
      socket.unshift(headOf(line, [...pairs, ["Connection", "close"]]));
      return void server.emit("connection", socket);
    }
    response.shouldKeepAlive = false;
    socket.on("drain", () => response.emit("drain"));
    response.once("finish", () => socket.destroySoon());
    handle(request, response, true);
  });

  // Node.js starts to enforce the timeouts at this event, and this server never listens itself.
  server.emit("listening");
  return (socket: Socket) => void server.emit("connection", socket);
}
