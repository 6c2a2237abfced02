import type { IncomingHttpHeaders } from "node:http";
import type { Http2Session } from "node:http2";
import type { Socket } from "node:net";
import { Code, ConnectError } from "@connectrpc/connect";
import { codeToHttpStatus, codeToString } from "@connectrpc/connect/protocol-connect";
import { isSameSecret } from "../core/same-secret.js";
import { sendText } from "../core/send-text.js";
import type { Request, Response } from "./metrics-page.js";

const FIRST_REQUEST_TIMEOUT_MS = 60_000;

/** Who may call: anyone who can open the unix socket, the holders of a token, or anyone at all. */
export type Access = "socket" | { token: string } | "anonymous";

/** Checks the requests to one listener against its access. */
export class Authenticator {
  readonly #timers = new WeakMap<object, NodeJS.Timeout>();

  constructor(readonly access: Access) {}

  /** Closes a connection that does not soon show the token. */
  closeUnlessAuthenticated(connection: Socket | Http2Session): void {
    if (typeof this.access !== "object") return;
    const timer = setTimeout(() => connection.destroy(), FIRST_REQUEST_TIMEOUT_MS).unref();
    this.#timers.set(connection, timer);
    connection.once("close", () => clearTimeout(timer));
  }

  /** Says whether the request may go on. It answers one that may not, without reading its body. */
  admits(request: Request, response: Response): boolean {
    const refusal = refusalOf(this.access, request.headers);
    const connection = "stream" in request ? request.stream.session : request.socket;
    if (refusal) refuse(refusal, request, response);
    else if (connection) clearTimeout(this.#timers.get(connection));
    return !refusal;
  }
}

function refusalOf(access: Access, headers: IncomingHttpHeaders): ConnectError | undefined {
  if (typeof access === "object") {
    const given = /^Bearer +(.*)$/i.exec(headers.authorization ?? "")?.[1] ?? "";
    if (!isSameSecret(given, access.token)) {
      const message = `This address needs the token that is in the file "token" of the node's data directory. Give it with --token-file or BARISTA_TOKEN.`;
      return new ConnectError(message, Code.Unauthenticated);
    }
  }
  // Without a token, any web page could otherwise drive a node on its visitor's loopback.
  if (access === "anonymous" && headers.origin !== undefined) {
    return new ConnectError("Requests from a browser need a token.", Code.PermissionDenied);
  }
  return undefined;
}

function refuse({ code, rawMessage }: ConnectError, request: Request, response: Response): void {
  const type = request.headers["content-type"] ?? "";
  if (type.startsWith("application/grpc")) {
    const status = { "grpc-status": code, "grpc-message": encodeURIComponent(rawMessage) };
    const headers = { "content-type": type, ...status };
    if (!("stream" in request)) return void sendText(response, 200, "", headers);
    // A status among the headers must end the stream. Responding to one that was reset throws.
    const { stream } = request;
    if (!stream.closed && !stream.destroyed) stream.respond(headers, { endStream: true });
    return;
  }
  const error = JSON.stringify({ code: codeToString(code), message: rawMessage });
  sendText(response, codeToHttpStatus(code), `${error}\n`, { "content-type": "application/json" });
}
