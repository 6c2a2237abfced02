// E2B's control plane: a REST API for the holders of keys.

import { unescape as percentDecode } from "node:querystring";
import { Code } from "@connectrpc/connect";
import type { Adapter, SignIn } from "../adapter.js";
import { BUILD_ROUTES } from "../builds/routes.js";
import { notServed, refusal } from "../errors.js";
import { type Exchange, errorBody, header, sendJson } from "../http.js";
import type { Routes } from "./call.js";
import { parse, readJson } from "./requests.js";
import { SANDBOX_ROUTES } from "./sandboxes.js";
import { SECRET_ROUTES } from "./secrets.js";
import { VOLUME_CONTENT_ROUTES } from "./volume-content.js";
import { VOLUME_ROUTES } from "./volumes.js";

const CONTROL_PATH = /^(\/v\d+)?\/(sandboxes|snapshots|templates|volumes|volumecontent|secrets)\b/;

/** The first that fits a request serves it. */
export const ROUTES: Routes = {
  ...SANDBOX_ROUTES,
  ...BUILD_ROUTES,
  ...SECRET_ROUTES,
  ...VOLUME_ROUTES,
  ...VOLUME_CONTENT_ROUTES,
};

const PATTERNS = Object.entries(ROUTES).map(([route, serve]) => ({
  pattern: new RegExp(`^${route.replace(/ID|PART/g, "([^/]+)")}$`),
  serve,
}));

export function isControlPath(path: string): boolean {
  return CONTROL_PATH.test(path);
}

/** It never rejects: a failure is the answer. */
export async function serveControl(
  shared: Adapter,
  signIn: SignIn,
  exchange: Exchange,
): Promise<void> {
  const { request, response, url } = exchange;
  try {
    const ticket = ticketIn(shared, exchange);
    const key = ticket?.key ?? header(request, "x-api-key");
    const own = signIn(key);
    if (!own) {
      const message = `Set E2B_API_KEY to a key from "barista key create", or to the one in the file "e2b-key" of the node's data directory.`;
      throw refusal(Code.Unauthenticated, message);
    }
    // The node refuses the changes too, but some routes give out a token even if they change nothing.
    if (own.isReadOnly && request.method !== "GET")
      throw refusal(Code.PermissionDenied, "This key is read-only. Use a full key.");
    const adapter = { ...shared, connection: own.connection, node: own.connection.rpc };
    // Older SDKs leave the version out of some paths, and mean the same.
    const route = `${request.method} ${url.pathname.replace(/^\/v\d+(?=\/)/, "")}`;
    const { pattern, serve } = PATTERNS.find((it) => it.pattern.test(route)) ?? {};
    if (!serve) throw notServed(route, "docs/guides/e2b.md lists what it serves.");
    const [, id = "", part = ""] = (pattern?.exec(route) ?? []).map((it) => percentDecode(it));
    const reply = await serve({
      ...exchange,
      ...{ adapter, key, ticket, id, part },
      body: async (schema) => parse(schema, await readJson(request)),
      query: (schema) => parse(schema, Object.fromEntries(url.searchParams)),
    });
    if (!reply) return;
    const { status, body, nextToken } = reply;
    if (nextToken) response.setHeader("x-next-token", nextToken);
    sendJson(exchange, status ?? (body ? 200 : 204), body);
  } catch (caught) {
    const body = errorBody(caught);
    sendJson(exchange, body.code, body);
  }
}

/** A volume's token is a bearer token, and an upload's ticket is in its URL and serves only for that. */
function ticketIn({ tickets }: Adapter, { request, url }: Exchange) {
  const inUrl = request.method === "PUT" && url.searchParams.get("ticket");
  const ticket = tickets.open(inUrl || header(request, "authorization").replace(/^Bearer /i, ""));
  if (!ticket) return undefined;
  const isVolumes = ticket.path.endsWith("/");
  const fits = isVolumes
    ? url.pathname.startsWith(ticket.path)
    : inUrl && url.pathname === ticket.path;
  return fits ? ticket : undefined;
}
