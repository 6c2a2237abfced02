import { createHash, timingSafeEqual } from "node:crypto";
import { createServer as createHttp1Server } from "node:http";
import { createServer as createHttp2Server } from "node:http2";
import type { Socket } from "node:net";
import {
  Code,
  ConnectError,
  type ConnectRouter,
  createContextKey,
  createContextValues,
  type HandlerContext,
  type Interceptor,
} from "@connectrpc/connect";
import { connectNodeAdapter } from "@connectrpc/connect-node";
import { toConnectError } from "../core/wire-errors.js";

const MAX_MESSAGE_BYTES = 4 << 20;
const WINDOW_BYTES = 1 << 20;
const FIRST_BYTES_TIMEOUT_MS = 60_000;
const HTTP2_PREFACE = "PRI";

type Handler = ReturnType<typeof connectNodeAdapter>;
type Response = Parameters<Handler>[1];

/** Who may call: anyone who can open the unix socket, the holders of a token, or anyone at all. */
export type Access = "socket" | { token: string } | "anonymous";

export const callerIsLocal = createContextKey(false);
const nodeResponse = createContextKey<Response | undefined>(undefined);

/** Serves gRPC and Connect on the connections that it is given, over HTTP/2 or HTTP/1.1. */
export function connectionHandler(routes: (router: ConnectRouter) => void, access: Access) {
  const responses = new WeakMap<object, Response>();
  const adapter = connectNodeAdapter({
    routes,
    readMaxBytes: MAX_MESSAGE_BYTES,
    // Streams are mostly local, and compressing them would cost more time than it saves.
    compressMinBytes: Number.MAX_SAFE_INTEGER,
    interceptors: [translateErrors, authenticate(access)],
    contextValues: (request) =>
      createContextValues()
        .set(callerIsLocal, access === "socket")
        .set(nodeResponse, responses.get(request)),
  });
  const handle: Handler = (request, response) => {
    responses.set(request, response);
    adapter(request, response);
  };
  const http1 = createHttp1Server({ requestTimeout: 0 }, handle);
  const http2 = createHttp2Server({ settings: { initialWindowSize: WINDOW_BYTES } }, handle);
  http2.on("session", (session) => session.setLocalWindowSize(16 * WINDOW_BYTES));

  return (socket: Socket): void => {
    socket.on("error", () => {}).setTimeout(FIRST_BYTES_TIMEOUT_MS, () => socket.destroy());
    socket.once("data", (first) => {
      socket.setTimeout(0).pause().unshift(first);
      if (HTTP2_PREFACE.startsWith(first.toString("latin1", 0, HTTP2_PREFACE.length))) {
        http2.emit("connection", socket);
      } else {
        http1.emit("connection", socket);
        socket.resume();
      }
    });
  };
}

/** Sends a stream's response headers now. The adapter would hold them until the first message. */
export function sendHeaders(context: HandlerContext): void {
  const response = context.values.get(nodeResponse);
  if (!response) return;
  response.writeHead(200, Object.fromEntries(context.responseHeader));
  if ("flushHeaders" in response) response.flushHeaders();
  Object.assign(response, { writeHead: () => response });
}

function authenticate(access: Access): Interceptor {
  const digest = (text: string) => createHash("sha256").update(text).digest();
  return (next) => (request) => {
    if (typeof access === "object") {
      const given = /^Bearer +(.*)$/i.exec(request.header.get("authorization") ?? "")?.[1] ?? "";
      if (!timingSafeEqual(digest(given), digest(access.token))) {
        const message = `This address needs the token that is in the file "token" of the node's data directory. Give it with --token-file or BARISTA_TOKEN.`;
        throw new ConnectError(message, Code.Unauthenticated);
      }
    }
    // Without a token, any web page could otherwise drive a node on its visitor's loopback.
    if (access === "anonymous" && request.header.has("origin")) {
      throw new ConnectError("Requests from a browser need a token.", Code.PermissionDenied);
    }
    return next(request);
  };
}

const translateErrors: Interceptor = (next) => async (request) => {
  try {
    const response = await next(request);
    return response.stream ? { ...response, message: translated(response.message) } : response;
  } catch (error) {
    throw toConnectError(error);
  }
};

async function* translated<T>(messages: AsyncIterable<T>): AsyncGenerator<T> {
  try {
    yield* messages;
  } catch (error) {
    throw toConnectError(error);
  }
}
