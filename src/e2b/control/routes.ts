// E2B's control plane: a REST API for the holders of keys.

import { unescape as percentDecode } from "node:querystring";
import { Code } from "@connectrpc/connect";
import type { z } from "zod";
import { isUp } from "../../core/states.js";
import type { Adapter, SignIn } from "../adapter.js";
import { notServed, refusal } from "../errors.js";
import { type Exchange, errorBody, header, sendJson } from "../http.js";
import { idOf } from "../sandbox.js";
import { createOnce, fork } from "./create.js";
import { changeSandbox, connect, getSandbox, kill, pause, setSandboxTimeout } from "./lifecycle.js";
import { listSandboxes, listSnapshots } from "./listings.js";
import { metricsOf } from "./metrics.js";
import { connectionTo, infoOf, snapshotInfo } from "./replies.js";
import * as requests from "./requests.js";
import { createSnapshot, deleteSnapshot } from "./templates.js";

/** Older SDKs leave the version out of some paths, and mean the same. */
const PATH = /^(?:\/v\d+)?\/([^/]+)(?:\/([^/]+)(\/.*)?)?$/;
const CONTROL_PATH = /^(\/v\d+)?\/(sandboxes|snapshots|templates|volumes|volumecontent|secrets)\b/;

interface Call extends Exchange {
  adapter: Adapter;
  id: string;
  body<T>(schema: z.ZodType<T>): Promise<T>;
  query<T>(schema: z.ZodType<T>): T;
}

/** The status is 200 by default, or 204 without a body. */
type Reply = { status?: number; body?: unknown; nextToken?: string };

export const ROUTES: Record<string, (call: Call) => Promise<Reply>> = {
  async "POST /sandboxes"({ adapter, request, body, signal }) {
    const key = header(request, "idempotency-key");
    const sandbox = await createOnce(adapter, await body(requests.CreateBody), key, signal);
    return { status: 201, body: connectionTo(adapter, sandbox) };
  },

  "GET /sandboxes": ({ adapter, query }) => listSandboxes(adapter, query(requests.SandboxQuery)),

  async "GET /sandboxes/ID"({ adapter, id }) {
    return { body: infoOf(adapter, await getSandbox(adapter, id)) };
  },

  async "DELETE /sandboxes/ID"({ adapter, id }) {
    await kill(adapter, idOf(await getSandbox(adapter, id)));
    return {};
  },

  async "POST /sandboxes/ID/connect"({ adapter, id, body }) {
    const { timeout, memory } = await body(requests.ConnectBody);
    return changeSandbox(adapter, id, async (sandbox) => {
      await connect(adapter, sandbox, timeout, memory);
      return { status: isUp(sandbox.state) ? 200 : 201, body: connectionTo(adapter, sandbox) };
    });
  },

  async "POST /sandboxes/ID/pause"({ adapter, id, body }) {
    const { memory } = await body(requests.PauseBody);
    await changeSandbox(adapter, id, (sandbox) => pause(adapter, sandbox, memory));
    return {};
  },

  async "POST /sandboxes/ID/timeout"({ adapter, id, body }) {
    const { timeout } = await body(requests.TimeoutBody);
    await changeSandbox(adapter, id, (sandbox) => setSandboxTimeout(adapter, sandbox, timeout));
    return {};
  },

  async "GET /sandboxes/ID/metrics"({ adapter, id, query }) {
    const sandbox = await getSandbox(adapter, id);
    return { body: await metricsOf(adapter, sandbox, query(requests.MetricsQuery)) };
  },

  async "POST /sandboxes/ID/fork"({ adapter, id, body }) {
    const { count, timeout } = await body(requests.ForkBody);
    const parent = await getSandbox(adapter, id);
    const outcomes = (await fork(adapter, parent, count, timeout)).map((it) =>
      it.status === "fulfilled"
        ? { sandbox: connectionTo(adapter, it.value) }
        : { error: errorBody(it.reason) },
    );
    return { status: 201, body: outcomes };
  },

  async "POST /sandboxes/ID/snapshots"({ adapter, id, body }) {
    const { name, memory } = await body(requests.SnapshotBody);
    if (!memory) throw notServed("snapshots of the filesystem alone", "Take a full one.");
    const made = await changeSandbox(adapter, id, () => createSnapshot(adapter, id, name));
    return { status: 201, body: snapshotInfo(made) };
  },

  "GET /snapshots": ({ adapter, query }) => listSnapshots(adapter, query(requests.SnapshotQuery)),

  async "DELETE /templates/ID"({ adapter, id }) {
    await deleteSnapshot(adapter, id);
    return {};
  },
};

const UNSERVED: [route: RegExp, what: string, advice: string][] = [
  [
    / \/templates/,
    "template builds, tags or aliases",
    'Build an OCI image, and use its reference or the name from "barista pull IMAGE --as NAME".',
  ],
  [/ \/volume/, "volumes", "Keep the files in a paused sandbox or in a snapshot."],
  [/ \/secrets/, "secrets", "Pass them in envs."],
  [/\/network$/, "changes to a sandbox's network", "Choose it when you create the sandbox."],
];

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
    const own = signIn(header(request, "x-api-key"));
    if (!own) {
      const message = `Set E2B_API_KEY to a key from "barista key create", or to the one in the file "e2b-key" of the node's data directory.`;
      throw refusal(Code.Unauthenticated, message);
    }
    // The node refuses the changes too, but some routes give out a token even if they change nothing.
    if (own.isReadOnly && request.method !== "GET")
      throw refusal(Code.PermissionDenied, "This key is read-only. Use a full key.");
    const adapter = { ...shared, connection: own.connection, node: own.connection.rpc };
    const [, resource = "", id = "", rest = ""] = PATH.exec(url.pathname) ?? [];
    const route = `${request.method} /${resource}${id && "/ID"}${rest}`;
    const serve = url.pathname === "/templates/tags" ? undefined : ROUTES[route];
    if (!serve) throw unserved(route);
    const { status, body, nextToken } = await serve({
      ...exchange,
      adapter,
      id: percentDecode(id),
      body: async (schema) => requests.parse(schema, await requests.readJson(request)),
      query: (schema) => requests.parse(schema, Object.fromEntries(url.searchParams)),
    });
    if (nextToken) response.setHeader("x-next-token", nextToken);
    sendJson(exchange, status ?? (body ? 200 : 204), body);
  } catch (caught) {
    const body = errorBody(caught);
    sendJson(exchange, body.code, body);
  }
}

function unserved(route: string): Error {
  const [, what = route, advice = "docs/guides/e2b.md lists what it serves."] =
    UNSERVED.find(([pattern]) => pattern.test(route)) ?? [];
  return notServed(what, advice);
}
