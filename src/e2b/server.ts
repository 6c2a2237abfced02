import type { RequestListener } from "node:http";
import { sendText } from "../core/send-text.js";
import { Turns } from "../core/turns.js";
import type { Instance } from "../gen/barista/node/v1alpha1/node_pb.js";
import { AccessTokens } from "./access-tokens.js";
import type { Adapter, SignIn } from "./adapter.js";
import { isControlPath, serveControl } from "./control/routes.js";
import { envdHandler, isEnvdPath } from "./envd/routes.js";
import { allSandboxes, idOf, isSandbox } from "./sandbox.js";

/** Where an SDK without E2B_SANDBOX_URL expects envd, the daemon in each of E2B's own sandboxes. */
const ENVD_PORT = 49_983;

/** Whether a host name that the gateway would pass to a workload is the adapter's to serve. */
export function isForEnvd(
  target: { port: number; instance: string },
  find: (id: string) => Instance | undefined,
): boolean {
  const instance = target.port === ENVD_PORT && find(target.instance);
  return !!instance && isSandbox(instance);
}

/** `connection` serves whoever has a sandbox's token, and so reaches every project. */
export interface E2bParts extends Pick<Adapter, "connection" | "endpoints"> {
  /** The node's own key, from which the sandboxes' tokens are derived. */
  apiKey: string;
  signIn: SignIn;
}

/** Serves E2B's two APIs: that of its control plane, and envd's for commands and files. */
export function e2bHandler(
  { signIn, apiKey, ...parts }: E2bParts,
  shutdownSignal: AbortSignal,
): RequestListener {
  const tokens = new AccessTokens(apiKey, async () => (await allSandboxes(adapter)).map(idOf));
  const adapter: Adapter = { ...parts, node: parts.connection.rpc, tokens, turns: new Turns() };
  const serveEnvd = envdHandler(adapter, shutdownSignal);
  const { hostname } = adapter.endpoints.origin;

  return (request, response) => {
    const closed = new AbortController();
    response.once("close", () => closed.abort());
    const url = new URL(`http://node${request.url?.startsWith("/") ? request.url : "/"}`);
    const exchange = { request, response, url, signal: closed.signal };
    if (isEnvdPath(url.pathname)) return void serveEnvd(exchange);
    if (isControlPath(url.pathname) || request.headers["x-api-key"])
      return void serveControl(adapter, signIn, exchange);
    sendText(response, 404, `Ask for the host PORT-INSTANCE.${hostname}.\n`);
  };
}
