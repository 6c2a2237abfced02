import {
  createServer,
  type IncomingMessage,
  type RequestListener,
  ServerResponse,
} from "node:http";
import { createServer as createHttp2Server } from "node:http2";
import type { Socket } from "node:net";
import { TLSSocket } from "node:tls";
import { hasBody, headOf, MAX_HEADER_BYTES, pairsOf } from "../core/http-headers.js";
import { byProtocol, SESSION_MEMORY_MB } from "../core/http2.js";
import { sendText } from "../core/send-text.js";
import { NODE_STOPPING, type Shutdown } from "../core/shutdown.js";
import type { Gateway, PortRequest } from "./gateway.js";
import { refuse } from "./refusal.js";
import type { Relayed } from "./relay.js";

/** Longer than clients keep an idle connection, so that it is they who close it. */
const KEEP_ALIVE_MS = 120_000;
const HEADERS_TIMEOUT_MS = 60_000;
/** Node.js reads pipelined requests without limit while no answer is being written. */
const MAX_PIPELINED = 128;
const MAX_STREAMS = 256;

export interface GatewayRoutes {
  gateway: Gateway;
  /** The port of an instance that a request is for, if it is for one. */
  routeOf(request: IncomingMessage): Pick<PortRequest, "target" | "refusal" | "reword"> | undefined;
  /** In a fleet, passes on a request for another node's instance, and gives false for any other. */
  passOn?(call: Relayed): Promise<boolean>;
  /** Serves every other request. */
  fallback: RequestListener;
}

/** Serves HTTP/2, and HTTP/1.1 with its upgrades, on the connections that it is given. */
export function gatewayHandler(
  { gateway, routeOf, passOn, fallback }: GatewayRoutes,
  shutdown: Shutdown,
) {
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
      const closing = request.httpVersionMajor === 1 && { connection: "close" };
      sendText(response, 503, `${NODE_STOPPING.rawMessage}\n`, { ...closing });
      return;
    }
    if (!isUpgrade) shutdown.awaitClose(response);
    const call = { request, response, isUpgrade };
    if (!passOn) serve(call);
    else
      passOn(call)
        .then((isPassed) => isPassed || serve(call))
        .catch((error) => refuse(response, error));
  }

  function serve({ request, response, isUpgrade }: Relayed): void {
    // Whatever waits for the close of the response would wait for ever.
    if (!response.socket || response.socket.destroyed) return;
    const route = routeOf(request);
    if (route) void gateway.serve({ request, response, ...route, isUpgrade });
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

  const http2 = http2Server(handle, shutdown);
  const acceptPlain = byProtocol(server, http2);
  return (socket: Socket): void => {
    socket.on("error", () => {});
    if (!(socket instanceof TLSSocket)) acceptPlain(socket);
    else
      (["h2", "gateway-2"].includes(String(socket.alpnProtocol)) ? http2 : server).emit(
        "connection",
        socket,
      );
  };
}

/** Node.js gives its requests and responses the methods of HTTP/1.1's, and this gives them the headers. */
function http2Server(handle: RequestListener, { ended }: Shutdown) {
  const options = {
    settings: { maxConcurrentStreams: MAX_STREAMS, maxHeaderListSize: MAX_HEADER_BYTES },
    maxSessionMemory: SESSION_MEMORY_MB,
  };
  return createHttp2Server(options, (request, response) => {
    const { headers, stream } = request;
    headers.host = headers[":authority"] ?? headers.host;
    if (!stream.endAfterHeaders && !headers["content-length"])
      headers["transfer-encoding"] = "chunked";
    stream.on("error", () => {});
    handle(request as unknown as IncomingMessage, response as unknown as ServerResponse);
  }).on("session", (session) => {
    const close = () => session.close();
    ended.addEventListener("abort", close);
    session.once("close", () => ended.removeEventListener("abort", close));
    // It ends only once its streams have.
    session.removeAllListeners("timeout").setTimeout(KEEP_ALIVE_MS, close);
  });
}
