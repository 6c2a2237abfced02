// The API of envd, the daemon in each of E2B's own sandboxes. Here the node serves it for all of them.
import { Code, ConnectError, createContextValues } from "@connectrpc/connect";
import { codeToHttpStatus, codeToString } from "@connectrpc/connect/protocol-connect";
import { connectNodeAdapter } from "@connectrpc/connect-node";
import { mapErrors } from "../../core/map-errors.js";
import { fromConnectError } from "../../core/wire-errors.js";
import { ErrorReason, type Instance } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { Filesystem } from "../../gen/e2b/filesystem_pb.js";
import { Process } from "../../gen/e2b/process_pb.js";
import type { Adapter } from "../adapter.js";
import { notServed, refusal } from "../errors.js";
import { type Exchange, errorBody, header, sendJson } from "../http.js";
import { idBySignature, idByToken, requireRunning } from "./access.js";
import { Caller, sandboxOfCall } from "./caller.js";
import { filesystemService } from "./filesystem-service.js";
import { processService } from "./process-service.js";
import { download, upload } from "./transfers.js";
import { Watchers } from "./watchers.js";

const MAX_MESSAGE_BYTES = 16 << 20;
const SERVICES = [Process, Filesystem];
const RPC_PATHS = SERVICES.flatMap(({ typeName, methods }) =>
  methods.map(({ name }) => `/${typeName}/${name}`),
);
const ENVD_STATUSES = { [Code.Unavailable]: 502, [Code.ResourceExhausted]: 507 };

const isRpcPath = (path: string) =>
  SERVICES.some(({ typeName }) => path.startsWith(`/${typeName}/`));

export function isEnvdPath(path: string): boolean {
  return path === "/health" || path === "/files" || isRpcPath(path);
}

/** The function that it gives never rejects: a failure is the answer. */
export function envdHandler(adapter: Adapter, shutdownSignal: AbortSignal) {
  const sandboxes = new WeakMap<object, Instance>();
  const watchers = new Watchers(shutdownSignal);
  const connect = connectNodeAdapter({
    routes: (router) =>
      router.service(Process, processService).service(Filesystem, filesystemService(watchers)),
    grpc: false,
    grpcWeb: false,
    readMaxBytes: MAX_MESSAGE_BYTES,
    compressMinBytes: Number.MAX_SAFE_INTEGER,
    shutdownSignal,
    interceptors: [mapErrors(forSdk)],
    contextValues: (request) =>
      createContextValues().set(sandboxOfCall, { adapter, sandbox: sandboxes.get(request) }),
  });

  /** The token is checked before any of the body is read. */
  async function serveRpc(exchange: Exchange): Promise<void> {
    const { request, response, url } = exchange;
    const id = idByToken(adapter, exchange);
    if (!RPC_PATHS.includes(url.pathname)) {
      throw notServed(url.pathname, "docs/guides/e2b.md lists what it serves.");
    }
    sandboxes.set(request, await requireRunning(adapter, id, { mayWake: true }));
    // The adapter throws on a name that is not fit for a URL.
    request.headers.host = "node";
    connect(request, response);
  }

  return (exchange: Exchange): Promise<void> =>
    isRpcPath(exchange.url.pathname)
      ? serveRpc(exchange).catch((caught) => refuseRpc(exchange, caught))
      : serveHttp(adapter, exchange).catch((caught) => sendError(exchange, caught));
}

async function serveHttp(adapter: Adapter, exchange: Exchange): Promise<void> {
  const { request, response, url, signal } = exchange;
  if (url.pathname === "/health") {
    // The SDKs ask this after every broken call, so it must wake nothing.
    await requireRunning(adapter, idByToken(adapter, exchange), { mayWake: false });
    return sendJson(exchange, 204);
  }
  // A signed URL is meant for browsers too. Any origin may use one, since cookies open nothing here.
  response
    .setHeader("access-control-allow-origin", "*")
    .setHeader("access-control-allow-headers", "*");
  if (request.method === "OPTIONS") return sendJson(exchange, 204);
  if (request.method !== "GET" && request.method !== "POST") {
    throw notServed(`${request.method} /files`, "Use GET or POST.");
  }
  const isSigned = url.searchParams.has("signature");
  if (!isSigned && !header(request, "x-access-token"))
    throw refusal(Code.Unauthenticated, "missing signature query parameter");
  const id = isSigned ? await idBySignature(adapter, exchange) : idByToken(adapter, exchange);
  await requireRunning(adapter, id, { mayWake: true });
  const caller = new Caller(adapter, id, url.searchParams.get("username") ?? "", { signal });
  try {
    await (request.method === "GET" ? download : upload)(caller, exchange);
  } catch (caught) {
    // After a transfer the SDKs do not ask whether the sandbox still runs, so they are told.
    await requireRunning(adapter, id, { mayWake: true });
    throw caught;
  }
}

/** The SDKs read no body of a failed streaming call, unless its status is 502. */
function refuseRpc(exchange: Exchange, caught: unknown): void {
  const { code, message } = fromConnectError(caught);
  if (code === Code.Unavailable) sendError(exchange, caught);
  else sendJson(exchange, codeToHttpStatus(code), { code: codeToString(code), message });
}

function sendError(exchange: Exchange, caught: unknown): void {
  const body = errorBody(forSdk(caught), ENVD_STATUSES);
  sendJson(exchange, body.code, body);
}

/** A lost guest is "unavailable". An SDK then asks for the sandbox's health, and reports that. */
function forSdk(caught: unknown): ConnectError {
  const { reason, code, message } = fromConnectError(caught);
  return new ConnectError(
    message,
    reason === ErrorReason.GUEST_UNREACHABLE ? Code.Unavailable : code,
  );
}
