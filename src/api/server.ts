import { createServer as createHttp1Server } from "node:http";
import { createServer as createHttp2Server, type ServerHttp2Stream } from "node:http2";
import type { Socket } from "node:net";
import { TLSSocket } from "node:tls";
import {
  type ConnectRouter,
  createContextKey,
  createContextValues,
  type HandlerContext,
  type Interceptor,
} from "@connectrpc/connect";
import { type ConnectNodeAdapterOptions, connectNodeAdapter } from "@connectrpc/connect-node";
import type { Registry } from "prom-client";
import {
  byProtocol,
  CONNECTION_WINDOW_BYTES,
  SESSION_MEMORY_MB,
  STREAM_WINDOW_BYTES,
} from "../core/http2.js";
import { mapErrors } from "../core/map-errors.js";
import { sendText } from "../core/send-text.js";
import type { Shutdown } from "../core/shutdown.js";
import { toConnectError } from "../core/wire-errors.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import type { Keys } from "../projects/keys.js";
import { type Access, Authenticator } from "./access.js";
import { asksForMetrics, type Request, type Response, sendMetrics } from "./metrics-page.js";

const MAX_MESSAGE_BYTES = 4 << 20;
const HTTP2_OPTIONS = {
  settings: { initialWindowSize: STREAM_WINDOW_BYTES },
  maxSessionMemory: SESSION_MEMORY_MB,
  // Each upload ends with a ping.
  maxOutstandingPings: 65_536,
};

/** What every listener of a node serves. */
export interface Api {
  routes(router: ConnectRouter): void;
  keys: Pick<Keys, "callerWith">;
  metrics: Registry;
  shutdown: Shutdown;
}

/** Whoever serves a call sets this. */
export const callerOfCall = createContextKey<Caller | undefined>(undefined);
const nodeResponse = createContextKey<Response | undefined>(undefined);

/** Serves gRPC and Connect on the connections that it is given, over HTTP/2 or HTTP/1.1. */
export function connectionHandler(api: Api, access: Access) {
  const { shutdown } = api;
  const authenticator = new Authenticator(access, api.keys);
  const handle = requestHandler(api, authenticator);
  const http1 = createHttp1Server({ requestTimeout: 0 }, (request, response) => {
    shutdown.awaitClose(response);
    handle(request, response);
  }).on("connection", (socket) => authenticator.closeUnlessAuthenticated(socket));
  const http2 = createHttp2Server(HTTP2_OPTIONS, handle).on("stream", closeAfterStatus);
  http2.on("session", (session) => {
    authenticator.closeUnlessAuthenticated(session);
    session.setLocalWindowSize(CONNECTION_WINDOW_BYTES);
    const close = () => session.close();
    shutdown.ended.addEventListener("abort", close);
    shutdown.awaitClose(
      session.once("close", () => shutdown.ended.removeEventListener("abort", close)),
    );
  });

  const acceptPlain = byProtocol(http1, http2);
  return (socket: Socket): void => {
    socket.on("error", () => {});
    if (socket instanceof TLSSocket) {
      return void (socket.alpnProtocol === "h2" ? http2 : http1).emit("connection", socket);
    }
    acceptPlain(socket);
  };
}

/** Serves calls whose callers have been admitted already. */
export function callHandler(
  shutdown: Shutdown,
  options: Pick<ConnectNodeAdapterOptions, "routes" | "grpc" | "grpcWeb">,
) {
  const admitted = new WeakMap<object, { caller: Caller; response: Response }>();
  const adapter = connectNodeAdapter({
    ...options,
    readMaxBytes: MAX_MESSAGE_BYTES,
    // Streams are mostly local, and compressing them would cost more time than it saves.
    compressMinBytes: Number.MAX_SAFE_INTEGER,
    shutdownSignal: shutdown.ended,
    interceptors: interceptorsOf(shutdown),
    contextValues: (request) =>
      createContextValues()
        .set(callerOfCall, admitted.get(request)?.caller)
        .set(nodeResponse, admitted.get(request)?.response),
  });
  return (request: Request, response: Response, caller?: Caller): void => {
    if (caller) admitted.set(request, { caller, response });
    adapter(request, response);
  };
}

function requestHandler({ routes, metrics, shutdown }: Api, authenticator: Authenticator) {
  const serveCall = callHandler(shutdown, { routes });
  return (request: Request, response: Response): void => {
    // An interceptor would come too late: the adapter reads the whole message before it runs one.
    const caller = authenticator.admit(request, response);
    if (!caller) return;
    if (asksForMetrics(request)) return void sendMetrics(metrics, request, response);
    // The adapter throws on a name that is not fit for a URL, and some clients send a socket's path.
    request.headers["stream" in request ? ":authority" : "host"] = "node";
    try {
      serveCall(request, response, caller);
    } catch {
      sendText(response, 400, "The request's headers are not valid.\n");
    }
  };
}

/** A call that is refused in mid-upload would otherwise stay open, and hold what it had not read. */
function closeAfterStatus(stream: ServerHttp2Stream): void {
  // Node.js sends the trailers one turn after it has been given them.
  const close = () => stream.destroyed || stream.state.remoteClose || stream.close();
  stream.once("wantTrailers", () => setImmediate(() => setImmediate(close)));
}

/** Sends a stream's response headers now. The adapter would hold them until the first message. */
export function sendHeaders(context: HandlerContext): void {
  const response = context.values.get(nodeResponse);
  if (!response) return;
  response.writeHead(200, Object.fromEntries(context.responseHeader));
  if ("flushHeaders" in response) response.flushHeaders();
  Object.assign(response, { writeHead: () => response });
}

/**
 * Whether a client whose stream has ended meant to end it. A Node.js client that cancels ends its
 * stream and only then resets it, and the reset arrives before the answer to a ping does.
 */
export async function clientIsWaiting(context: HandlerContext): Promise<boolean> {
  const response = context.values.get(nodeResponse);
  if (!response || !("stream" in response)) return !context.signal.aborted;
  const { stream } = response;
  if (stream.closed || stream.destroyed) return false;
  const failed = await new Promise((resolve) => stream.session?.ping(resolve));
  return !failed && !stream.closed && !stream.destroyed;
}

/** What every call passes, whether it comes over a socket or from within the process. */
export function interceptorsOf({ ended, refuseNewWork }: Shutdown): Interceptor[] {
  // A call that the node's stop ends may fail in any way, and its client is told the real cause.
  const statusOf = (error: unknown) => (ended.aborted ? ended.reason : toConnectError(error));
  return [mapErrors(statusOf), refuseNewWork];
}
