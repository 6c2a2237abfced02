import { isIP, type Socket } from "node:net";
import { LRUCache } from "lru-cache";
import type { Logger } from "pino";
import { type GuardNeeds, guardedService } from "../api/guard.js";
import { inProcessTransport } from "../api/in-process.js";
import { Connection } from "../client/connection.js";
import { formatAddress, isLoopback, parseAddress, usesTls } from "../core/address.js";
import { invalid } from "../core/errors.js";
import { isSameSecret } from "../core/same-secret.js";
import type { Shutdown } from "../core/shutdown.js";
import { e2bHandler, isForEnvd } from "../e2b/server.js";
import { Endpoints } from "../gateway/endpoints.js";
import type { GatewayNeeds } from "../gateway/gateway.js";
import { Gateway } from "../gateway/gateway.js";
import { gatewayHandler } from "../gateway/server.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import { E2B_KEY, SANDBOX_TOKEN } from "../projects/callers.js";
import type { DataDir } from "./data-dir.js";
import { type Listener, listen } from "./listen.js";
import { type TlsOptions, tlsTransport } from "./tls.js";

/** Each key that uses E2B's API has a connection of its own to the node. */
const MOST_CONNECTIONS = 256;

export interface GatewayOptions extends TlsOptions {
  /** HOST:PORT. The default is no gateway. */
  gateway?: string;
  /** A domain, or the URL under which clients reach the gateway through a proxy. */
  gatewayDomain?: string;
}

export interface OpenGateway extends Listener {
  endpoints: Endpoints;
}

/** Refuses at once what could not be served, and gives the function that opens the gateway. */
export function planGateway(options: GatewayOptions) {
  const { gateway, gatewayDomain = "localhost" } = options;
  if (gateway === undefined) return undefined;
  const address = parseAddress(gateway);
  if ("path" in address) throw invalid("--gateway takes HOST:PORT, such as 127.0.0.1:8080.");
  const isTls = usesTls(address) && (address.scheme === "https" || !!options.tlsCert);
  const secure = isTls ? tlsTransport(formatAddress(address), options, ["http/1.1"]) : undefined;
  const originAt = originOf(gatewayDomain, isTls);
  const listensOnLoopback = isLoopback(address.host);

  return async (
    parts: GuardNeeds & GatewayNeeds,
    dataDir: DataDir,
    shutdown: Shutdown,
    log: Logger,
  ): Promise<OpenGateway> => {
    const key = await dataDir.secret("gateway-key");
    const nodeToken = await dataDir.secret("token");
    const apiKey = await dataDir.secret("e2b-key", "e2b_");
    // The names of the endpoints hold the port, which may be chosen only now.
    let accept = (socket: Socket): void => void socket.destroy();
    const deliver = (socket: Socket) => accept(socket);
    const listener = await listen(address, secure?.(deliver) ?? deliver, "--gateway");
    const endpoints = new Endpoints(originAt(listener.address.replace(/.*:/, "")), key);

    const settings = { endpoints, nodeToken, listensOnLoopback };
    const gateway = new Gateway(parts, settings);
    const service = guardedService({ ...parts, endpoints });
    const connections = new LRUCache<string, Connection, Caller>({
      max: MOST_CONNECTIONS,
      memoMethod: (_, __, { context }) =>
        new Connection(inProcessTransport(service, context, shutdown)),
    });
    const connectionOf = (caller: Caller) =>
      connections.memo(JSON.stringify(caller), { context: caller });
    const signIn = (given: string) => {
      const caller = isSameSecret(given, apiKey) ? E2B_KEY : parts.keys.callerWith(given);
      return caller && { connection: connectionOf(caller), isReadOnly: caller.readOnly };
    };
    const connection = connectionOf(SANDBOX_TOKEN);
    const fallback = e2bHandler({ connection, endpoints, apiKey, signIn }, shutdown.ended);
    const find = (id: string) => parts.journal.read.findInstance(id)?.instance;
    const targetOf = (host?: string) => {
      const target = endpoints.targetOf(host);
      return target && isForEnvd(target, find) ? undefined : target;
    };
    accept = gatewayHandler({ gateway, targetOf, fallback }, shutdown);
    if (!isTls && !listensOnLoopback) {
      log.warn("the gateway has no TLS, so its tokens travel in the clear: give --tls-cert");
    }
    return { ...listener, endpoints };
  };
}

/** A bare domain takes the gateway's own scheme and port. */
function originOf(text: string, isTls: boolean): (port: string) => URL {
  const [, scheme, domain = "", port] =
    /^(https?:\/\/)?(?:\*?\.)?((?:[a-z\d-]+\.)*[a-z\d-]+)\.?(:\d+)?\/?$/i.exec(text.trim()) ?? [];
  if (isIP(domain) || !URL.canParse(`http://${domain}${port ?? ""}`)) {
    throw invalid(
      `--gateway-domain is "${text}". Give a domain such as boxes.example.com or, behind a proxy, a URL such as https://boxes.example.com.`,
    );
  }
  return (ownPort) =>
    scheme
      ? new URL(`${scheme}${domain}${port ?? ""}`)
      : new URL(`${isTls ? "https" : "http"}://${domain}${port ?? `:${ownPort}`}`);
}
