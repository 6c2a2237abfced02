// Serves the web console: its files, Contract A for whoever is signed in, and the few calls that a browser needs besides.
import { readFile } from "node:fs/promises";
import type { IncomingMessage, RequestListener, ServerResponse } from "node:http";
import { Code, type HandlerContext, type ServiceImpl } from "@connectrpc/connect";
import { codeToHttpStatus, codeToString } from "@connectrpc/connect/protocol-connect";
import { ACCESS } from "../api/guard.js";
import { callerOfCall, callHandler } from "../api/server.js";
import type { Connection } from "../client/connection.js";
import { BaristaError, forbidden, notFound } from "../core/errors.js";
import { required } from "../core/required.js";
import { sendText } from "../core/send-text.js";
import type { Shutdown } from "../core/shutdown.js";
import { Console } from "../gen/barista/console/v1/console_pb.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import { ErrorReason, NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import { OneTimeCodes, type Sessions } from "./sessions.js";
import { openTerminal, watchTerminal } from "./terminals.js";
import { type Download, sendDownload, takeUpload } from "./transfers.js";

const FILES = new URL("../web/", import.meta.url);
const TYPES: Record<string, string> = {
  "/main.js": "text/javascript",
  "/styles.css": "text/css",
  "/icon.svg": "image/svg+xml",
};
const HEADERS = {
  // The terminal writes styles of its own. No style can fetch anything.
  "content-security-policy":
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
  "cross-origin-opener-policy": "same-origin",
  "cross-origin-resource-policy": "same-origin",
  "x-content-type-options": "nosniff",
  "referrer-policy": "same-origin",
  "cache-control": "no-store",
};
const SIGN_IN_PATH = `/${Console.typeName}/${Console.method.signIn.name}`;
const MAX_SIGN_IN_BYTES = 4096;
/** Only an upload, which takes a session, may be sent for longer. */
const BODY_TIMEOUT_MS = 30_000;
const READING_PATHS = NodeAgent.methods
  .filter(({ localName }) => Reflect.get(ACCESS, localName) === "read")
  .map(({ name }) => `/${NodeAgent.typeName}/${name}`);

export interface ConsoleParts {
  service: ServiceImpl<typeof NodeAgent>;
  connectionOf(caller: Caller): Connection;
  sessions: Sessions;
  /** Those under which browsers may reach it. Any other name may be an attacker's, pointed at this address. */
  origins: URL[];
  shutdown: Shutdown;
}

const tokenIn = (header: string | null | undefined) => header?.replace(/^Bearer /, "") ?? "";
const passive = (caller: Caller): Caller => ({ ...caller, isPassive: true });

export function consoleHandler({
  service,
  connectionOf,
  sessions,
  origins,
  shutdown,
}: ConsoleParts): RequestListener {
  const downloads = new OneTimeCodes<Download & { caller: Caller }>(60_000);
  const callerOf = ({ values }: HandlerContext) =>
    required(values.get(callerOfCall), "a call's caller");

  const own: ServiceImpl<typeof Console> = {
    signIn({ secret }) {
      const token = sessions.signIn(secret.trim()) ?? "";
      const { name, project, isAdmin, readOnly } =
        sessions.callerWith(token) ??
        refuse(
          'That key or link is unknown, used up or expired. "barista console" prints a new link.',
        );
      return { token, name, project, isAdmin, readOnly };
    },
    signOut(_, { requestHeader }) {
      sessions.signOut(tokenIn(requestHeader.get("authorization")));
      return {};
    },
    openTerminal: (request, context) =>
      openTerminal(connectionOf(callerOf(context)), request, context.signal),
    watchTerminal: (request, context) =>
      watchTerminal(connectionOf(passive(callerOf(context))), request, context.signal),
    createDownload: ({ instanceId, path, capsuleId }, context) => ({
      url: `/download?ticket=${downloads.add({ instanceId, path, capsuleId, caller: callerOf(context) })}`,
    }),
  };
  const serveCall = callHandler(shutdown, {
    routes: (router) => router.service(NodeAgent, service).service(Console, own),
    grpc: false,
    grpcWeb: false,
  });

  async function serve(
    request: IncomingMessage,
    response: ServerResponse,
    signal: AbortSignal,
  ): Promise<void> {
    const { method, headers } = request;
    const patience = setTimeout(
      () => request.complete || request.destroy(),
      BODY_TIMEOUT_MS,
    ).unref();
    if (!origins.some(({ host }) => host === headers.host?.toLowerCase()))
      throw forbidden(
        `The console is at ${origins[0]?.origin}. For another name, start the node with --console-url.`,
      );
    const { pathname, searchParams } = new URL(
      `http://node${request.url?.startsWith("/") ? request.url : "/"}`,
    );
    if (method === "GET" && pathname === "/download") {
      const { caller, ...place } =
        downloads.take(searchParams.get("ticket") ?? "") ??
        raise(notFound("This download has been used, or has expired."));
      return sendDownload(connectionOf(passive(caller)), place, response, signal);
    }
    if (method === "GET") {
      const content = await readFile(
        new URL(TYPES[pathname] ? `.${pathname}` : "index.html", FILES),
      );
      return void response
        .writeHead(200, { "content-type": `${TYPES[pathname] ?? "text/html"}; charset=utf-8` })
        .end(content);
    }

    if (method !== "POST" || !origins.some(({ origin }) => origin === headers.origin))
      throw forbidden("Only the console's own page may call it.");
    if (pathname === SIGN_IN_PATH) {
      if (!(Number(headers["content-length"]) <= MAX_SIGN_IN_BYTES))
        refuse("That is too long for a key.");
      return serveCall(request, response);
    }
    const caller =
      sessions.callerWith(tokenIn(headers.authorization)) ??
      refuse("The session has ended. Sign in again.");
    // A session must not be able to prolong itself.
    if (pathname.endsWith(`/${NodeAgent.method.createConsoleLink.name}`))
      throw forbidden('Use "barista console" for a link.');
    if (pathname === "/upload") {
      clearTimeout(patience);
      const place = {
        instanceId: searchParams.get("instance") ?? "",
        path: searchParams.get("path") ?? "",
      };
      await takeUpload(connectionOf(caller), place, request, signal);
      return void response.writeHead(204).end();
    }
    for (const name of Object.keys(headers)) if (name.startsWith("barista-")) delete headers[name];
    serveCall(request, response, READING_PATHS.includes(pathname) ? passive(caller) : caller);
  }

  return (request, response) => {
    const closed = new AbortController();
    shutdown.awaitClose(response.once("close", () => closed.abort()));
    for (const [name, value] of Object.entries(HEADERS)) response.setHeader(name, value);
    serve(request, response, closed.signal).catch((caught) => {
      if (response.headersSent) return void response.destroy();
      const { code, message } = BaristaError.from(caught);
      request.resume();
      sendText(
        response,
        codeToHttpStatus(code),
        JSON.stringify({ code: codeToString(code), message }),
        { "content-type": "application/json" },
      );
    });
  };
}

function refuse(message: string): never {
  return raise(new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.Unauthenticated }));
}

function raise(error: Error): never {
  throw error;
}
