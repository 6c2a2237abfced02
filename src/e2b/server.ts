import type { RequestListener } from "node:http";
import { sendText } from "../core/send-text.js";
import { Turns } from "../core/turns.js";
import type { Instance } from "../gen/barista/node/v1alpha1/node_pb.js";
import { AccessTokens, type TokenOf } from "./access-tokens.js";
import type { Adapter, SignIn } from "./adapter.js";
import { Builds } from "./builds/builds.js";
import { isControlPath, serveControl } from "./control/routes.js";
import { envdHandler, isEnvdPath } from "./envd/routes.js";
import { MetricsHistory } from "./metrics-history.js";
import { allSandboxes, idOf } from "./sandbox.js";
import { Tickets } from "./tickets.js";

/** `connection` serves whoever has a sandbox's token, and so reaches every project. */
export interface E2bParts extends Pick<Adapter, "connection" | "endpoints" | "isPublic"> {
  tokenOf: TokenOf;
  /** No client has it. */
  secret: string;
  signIn: SignIn;
  /** Of this node alone, however large its fleet is. */
  runningHere(): Instance[];
}

/** Serves E2B's two APIs: that of its control plane, and envd's for commands and files. */
export function e2bHandler(
  { signIn, tokenOf, secret, runningHere, ...parts }: E2bParts,
  shutdownSignal: AbortSignal,
): RequestListener {
  const tokens = new AccessTokens(tokenOf, async () => (await allSandboxes(adapter)).map(idOf));
  const node = parts.connection.rpc;
  const adapter: Adapter = {
    ...{ ...parts, node, tokens, turns: new Turns(), tickets: new Tickets(secret) },
    builds: new Builds(shutdownSignal),
    metrics: new MetricsHistory(node, runningHere, shutdownSignal),
  };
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
