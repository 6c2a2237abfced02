import type { IncomingHttpHeaders } from "node:http";
import type { Http2Session } from "node:http2";
import type { Socket } from "node:net";
import { fromBinary } from "@bufbuild/protobuf";
import { Code, ConnectError } from "@connectrpc/connect";
import { codeToHttpStatus, codeToString } from "@connectrpc/connect/protocol-connect";
import { forbidden } from "../core/errors.js";
import { storedName } from "../core/names.js";
import { CALLER_HEADER, HOPS_HEADER } from "../core/peer-headers.js";
import { CONFINED_HEADER, KEY_PREFIX, PROJECT_HEADER } from "../core/projects.js";
import { isSameSecret } from "../core/same-secret.js";
import { sendText } from "../core/send-text.js";
import { toConnectError } from "../core/wire-errors.js";
import { type Caller, CallerSchema } from "../gen/barista/journal/v1/journal_pb.js";
import { administrator, confined } from "../projects/callers.js";
import type { Keys } from "../projects/keys.js";
import { asksForMetrics, type Request, type Response } from "./metrics-page.js";

const FIRST_REQUEST_TIMEOUT_MS = 60_000;

/** Who may call without a key: anyone who can open the unix socket, the holders of a token, or anyone at all. A peer says for whom it calls. */
export type Access = "socket" | { token: string } | "anonymous" | "peer";

/** Checks the requests to one listener against its access. */
export class Authenticator {
  readonly #timers = new WeakMap<object, NodeJS.Timeout>();

  constructor(
    private readonly access: Access,
    private readonly keys: Pick<Keys, "callerWith">,
  ) {}

  /** Closes a connection that does not soon show the token. */
  closeUnlessAuthenticated(connection: Socket | Http2Session): void {
    if (typeof this.access !== "object") return;
    const timer = setTimeout(() => connection.destroy(), FIRST_REQUEST_TIMEOUT_MS).unref();
    this.#timers.set(connection, timer);
    connection.once("close", () => clearTimeout(timer));
  }

  /** Says who is calling. It answers a request that may not go on, without reading its body. */
  admit(request: Request, response: Response): Caller | undefined {
    try {
      const found = this.#callerOf(request.headers);
      const caller = CONFINED_HEADER in request.headers ? confined(found) : found;
      if (asksForMetrics(request) && !caller.isAdmin)
        throw forbidden("The metrics cover every project, and so need the node's token.");
      const connection = "stream" in request ? request.stream.session : request.socket;
      if (connection) clearTimeout(this.#timers.get(connection));
      return caller;
    } catch (error) {
      refuse(toConnectError(error), request, response);
      return undefined;
    }
  }

  #callerOf(headers: IncomingHttpHeaders): Caller {
    const { access } = this;
    if (access === "peer")
      return fromBinary(CallerSchema, Buffer.from(String(headers[CALLER_HEADER]), "base64"));
    // A call that has been passed on is never placed or sought again, which is not for a client to choose.
    delete headers[HOPS_HEADER];
    const given = /^Bearer +(.*)$/i.exec(headers.authorization ?? "")?.[1] ?? "";
    const named = headers[PROJECT_HEADER];
    const project = named === undefined ? undefined : storedName(String(named), "a project");
    if (typeof access === "object" && isSameSecret(given, access.token))
      return administrator("token", project);
    // A key that has ended must not fall back on the listener's own access.
    if (given.startsWith(KEY_PREFIX)) return this.#holderOf(given, project);
    if (typeof access === "object") {
      const message = `This address needs a key, or the token that is in the file "token" of the node's data directory. Give it with "barista login", --token-file or BARISTA_TOKEN.`;
      throw new ConnectError(message, Code.Unauthenticated);
    }
    // Without a token, any web page could otherwise drive a node on its visitor's loopback.
    if (access === "anonymous" && headers.origin !== undefined)
      throw forbidden("Requests from a browser need a token.");
    return administrator(access, project);
  }

  #holderOf(key: string, project: string | undefined): Caller {
    const caller = this.keys.callerWith(key);
    if (!caller) {
      const message =
        "The key is unknown, has expired or was revoked. Ask the node's administrator for another.";
      throw new ConnectError(message, Code.Unauthenticated);
    }
    if (project === undefined || project === caller.project) return caller;
    throw forbidden(`This key is for the project ${caller.project}. Leave out --project.`);
  }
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
