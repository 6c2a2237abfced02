import type { RequestListener } from "node:http";
import { sendText } from "../core/send-text.js";
import type { Instance } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Adapter } from "./adapter.js";
import { isControlPath, serveControl } from "./control/routes.js";
import { envdHandler, isEnvdPath } from "./envd/routes.js";
import { accessTokenOf, allSandboxes, idOf, isSandbox } from "./sandbox.js";
import { Signers } from "./signers.js";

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

/** Serves E2B's two APIs: that of its control plane, and envd's for commands and files. */
export function e2bHandler(
  parts: Omit<Adapter, "signers">,
  shutdownSignal: AbortSignal,
): RequestListener {
  const signers = new Signers(async () =>
    (await allSandboxes(adapter))
      .map(idOf)
      .map((id) => ({ id, token: accessTokenOf(adapter, id) })),
  );
  const adapter: Adapter = { ...parts, signers };
  const serveEnvd = envdHandler(adapter, shutdownSignal);
  const { hostname } = adapter.endpoints.origin;

  return (request, response) => {
    const over = new AbortController();
    response.once("close", () => over.abort());
    const url = new URL(`http://node${request.url?.startsWith("/") ? request.url : "/"}`);
    const exchange = { request, response, url, signal: over.signal };
    if (isEnvdPath(url.pathname)) void serveEnvd(exchange);
    else if (isControlPath(url.pathname) || request.headers["x-api-key"]) {
      void serveControl(adapter, exchange);
    } else sendText(response, 404, `Ask for the host PORT-INSTANCE.${hostname}.\n`);
  };
}
