import { once } from "node:events";
import { createSecureServer, createServer, type Http2Server, type Http2Session } from "node:http2";
import { Code } from "@connectrpc/connect";
import { TOKEN_HEADER } from "../../core/guest-layout.js";
import {
  GUEST_CONNECTION_WINDOW_BYTES,
  SESSION_MEMORY_MB,
  STREAM_WINDOW_BYTES,
} from "../../core/http2.js";
import { mutualTls } from "../../core/mutual-tls.js";
import { type Bootstrap, GuestAgent } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { statusError } from "../errors.js";
import { serveDatagrams } from "./datagrams.js";
import { refuseCall, serveCall, type UntypedHandler } from "./grpc.js";
import type { GuestService } from "./service.js";
import { isToken } from "./token.js";

/** Serves gRPC to callers that have the token. Resolves once it listens. */
export async function serve(instance: Bootstrap, service: GuestService): Promise<void> {
  const { port, tls } = instance;
  const options = {
    settings: { initialWindowSize: STREAM_WINDOW_BYTES },
    maxSessionMemory: SESSION_MEMORY_MB,
  };
  const server: Http2Server = tls
    ? createSecureServer({ ...options, ...mutualTls(tls), requestCert: true })
    : createServer(options);
  server.on("stream", (stream, headers) => {
    // A broken stream is an everyday event, and its call learns of it from "close".
    stream.on("error", () => {});
    if (!isToken(String(headers[TOKEN_HEADER] ?? ""), instance)) {
      const message = `The instance's token is wrong or missing. Send it in ${TOKEN_HEADER}.`;
      return refuseCall(stream, statusError(Code.Unauthenticated, message));
    }
    const path = headers[":path"];
    const method = GuestAgent.methods.find(
      ({ name }) => path === `/${GuestAgent.typeName}/${name}`,
    );
    const handler = method && service[method.localName as keyof GuestService];
    if (handler) return serveCall(stream, method, handler as UntypedHandler);
    const message = `This instance's agent does not serve ${path}. A stop and a start update it.`;
    refuseCall(stream, statusError(Code.Unimplemented, message));
  });

  const sessions = new Set<Http2Session>();
  server.on("connection", (socket) => socket.setNoDelay(true));
  server.on("session", (session) => {
    // A connection from before a restore may look alive, and hold back a command's output, until
    // something is sent on it. The node always makes a new one, so that is the time to find out.
    for (const old of sessions) if (!old.destroyed) old.ping(() => {});
    sessions.add(session);
    session.once("close", () => sessions.delete(session));
    session.setLocalWindowSize(GUEST_CONNECTION_WINDOW_BYTES);
  });

  if (!tls) serveDatagrams(instance);
  await once(server.listen(port, "0.0.0.0"), "listening");
  server.on("error", (error) => console.error(`Cannot accept a connection: ${error.message}`));
}
