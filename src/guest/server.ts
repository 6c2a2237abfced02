import { timingSafeEqual } from "node:crypto";
import { once } from "node:events";
import { createServer, type Http2ServerRequest, type Http2Session } from "node:http2";
import { Code } from "@connectrpc/connect";
import { connectNodeAdapter } from "@connectrpc/connect-node";
import { TOKEN_HEADER } from "../core/guest-layout.js";
import { type Bootstrap, GuestAgent } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import type { GuestService } from "./service.js";

/** A chunk of 1 MiB, and room for the message around it. */
const MAX_MESSAGE_BYTES = (1 << 20) + 1024;
const STREAM_WINDOW_BYTES = 1 << 20;
const CONNECTION_WINDOW_BYTES = 16 << 20;
/** Node.js refuses new streams while a connection's queued data is beyond this. */
const MAX_CONNECTION_MEMORY_MB = 256;

/** Serves gRPC over cleartext HTTP/2 to callers that have the token. Resolves once it listens. */
export async function serve({ token, port }: Bootstrap, service: GuestService): Promise<void> {
  const handle = connectNodeAdapter({
    routes: (router) => router.service(GuestAgent, service),
    connect: false,
    grpcWeb: false,
    acceptCompression: [],
    readMaxBytes: MAX_MESSAGE_BYTES,
  });
  const server = createServer({
    settings: { initialWindowSize: STREAM_WINDOW_BYTES },
    maxSessionMemory: MAX_CONNECTION_MEMORY_MB,
  });
  server.on("request", (request, response) => {
    // Node.js caches the date with a timer.
    response.sendDate = false;
    if (hasToken(request, token)) handle(request, response);
    else refuse(request);
  });

  const sessions = new Set<Http2Session>();
  server.on("connection", (socket) => socket.setNoDelay(true));
  server.on("session", (session) => {
    // A connection from before a restore may look alive, and hold back a command's output, until
    // something is sent on it. The node always makes a new one, so that is the time to find out.
    for (const old of sessions) if (!old.destroyed) old.ping(() => {});
    sessions.add(session);
    session.once("close", () => sessions.delete(session));
    session.setLocalWindowSize(CONNECTION_WINDOW_BYTES);
  });

  await once(server.listen(port, "0.0.0.0"), "listening");
  server.on("error", (error) => console.error(`Cannot accept a connection: ${error.message}`));
}

function hasToken(request: Http2ServerRequest, token: string): boolean {
  const given = Buffer.from(String(request.headers[TOKEN_HEADER] ?? ""));
  const wanted = Buffer.from(token);
  return wanted.length > 0 && given.length === wanted.length && timingSafeEqual(given, wanted);
}

/** Answers before any of the request's body is read. */
function refuse({ stream }: Http2ServerRequest): void {
  const headers = {
    "content-type": "application/grpc",
    "grpc-status": Code.Unauthenticated,
    "grpc-message": `The instance's token is wrong or missing. Send it in ${TOKEN_HEADER}.`,
  };
  stream.respond(headers, { endStream: true });
}
