// Which of the gateway's requests are for a port of an instance, and how E2B would refuse them.
import type { IncomingMessage } from "node:http";
import { isUlid } from "../core/ids.js";
import { isSameSecret } from "../core/same-secret.js";
import { NothingListens } from "../gateway/connections.js";
import type { Endpoints } from "../gateway/endpoints.js";
import { Refusal } from "../gateway/refusal.js";
import type { GatewayRoutes } from "../gateway/server.js";
import type { Instance } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { TokenOf } from "./access-tokens.js";
import { header } from "./http.js";
import { idOf, isSandbox, stateOf } from "./sandbox.js";

/** That of envd, the daemon in each of E2B's own sandboxes. The adapter serves it. */
const ENVD_PORT = 49_983;
const INTERPRETER_PORT = 49_999;
/** The code interpreter's packages send no token with these, which run no code. */
const CONTEXT_PATH = /^\/contexts(\/[\w-]+(\/restart)?)?$/;

export function portRouter(
  endpoints: Endpoints,
  tokenOf: TokenOf,
  find: (id: string) => Instance | undefined,
): GatewayRoutes["routeOf"] {
  return (request) => {
    const byHost = endpoints.targetOf(request.headers.host);
    const target = byHost ?? targetInHeaders(request);
    if (!target) return undefined;
    const instance = find(target.instance);
    // The headers reach only what E2B's API has made.
    const isE2bs = instance ? isSandbox(instance) : !byHost;
    if (target.port === ENVD_PORT && (isE2bs || !byHost)) return undefined;
    if (!isE2bs) return byHost ? { target } : undefined;
    const hasToken = !!header(request, "e2b-traffic-access-token");
    const mayPass =
      !instance ||
      !runsCode(request, target.port) ||
      isSameSecret(header(request, "x-access-token"), tokenOf(idOf(instance)));
    return {
      target,
      refusal: mayPass
        ? undefined
        : new Refusal(403, "Running code takes the sandbox's access token."),
      reword: (refusal) => asE2b(refusal, target, find(target.instance), hasToken),
    };
  };
}

/** The instance that a request is for, whether for a port of its own or for envd's. */
export function instanceIn(request: IncomingMessage, endpoints: Endpoints): string | undefined {
  const id = header(request, "e2b-sandbox-id");
  return endpoints.targetOf(request.headers.host)?.instance ?? (isUlid(id) ? id : undefined);
}

/** A sandbox's id is in the URL of each of its public ports, so that alone must not be enough for this. */
function runsCode({ method, url = "" }: IncomingMessage, port: number): boolean {
  return port === INTERPRETER_PORT && method !== "GET" && !CONTEXT_PATH.test(url);
}

function targetInHeaders(request: IncomingMessage) {
  const [instance, port] = [
    header(request, "e2b-sandbox-id"),
    Number(header(request, "e2b-sandbox-port")),
  ];
  return isUlid(instance) && Number.isInteger(port) && port > 0 ? { instance, port } : undefined;
}

/** The SDKs look for these very words. */
function asE2b(
  { status, cause, message }: Refusal,
  { instance: sandboxId, port }: { instance: string; port: number },
  sandbox: Instance | undefined,
  hasToken: boolean,
) {
  const state = sandbox && stateOf(sandbox);
  if (state && status === 401) {
    const fault = hasToken ? "is invalid" : "is missing";
    return {
      sandboxId,
      message: `The traffic access token ${fault}. Send it in the header e2b-traffic-access-token.`,
      code: 403,
    };
  }
  if (cause instanceof NothingListens)
    return { sandboxId, message: "The sandbox is running but port is not open", port, code: 502 };
  const isAsleep = state === "paused" && !sandbox?.policy?.wakeOnUse;
  if (!state || isAsleep) return { sandboxId, message: "The sandbox was not found", code: 502 };
  return { sandboxId, message, code: status };
}
