import { isIP, type Socket } from "node:net";
import type { Logger } from "pino";
import { formatAddress, isLoopback, parseAddress, usesTls } from "../core/address.js";
import { invalid } from "../core/errors.js";
import { isSameSecret } from "../core/same-secret.js";
import type { Shutdown } from "../core/shutdown.js";
import { accessTokens } from "../e2b/access-tokens.js";
import { instanceIn, portRouter } from "../e2b/ports.js";
import { e2bHandler } from "../e2b/server.js";
import { Endpoints } from "../gateway/endpoints.js";
import type { GatewayNeeds } from "../gateway/gateway.js";
import { Gateway } from "../gateway/gateway.js";
import { Relay, type Relayed } from "../gateway/relay.js";
import { gatewayHandler } from "../gateway/server.js";
import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Range } from "../network/range.js";
import { isInternet } from "../network/walls.js";
import { E2B_KEY, SANDBOX_TOKEN } from "../projects/callers.js";
import { type ApiParts, openApi } from "./api.js";
import type { DataDir } from "./data-dir.js";
import { type Listener, listen } from "./listen.js";
import { type TlsOptions, tlsTransport } from "./tls.js";

export interface GatewayOptions extends TlsOptions {
  /** HOST:PORT. The default is no gateway. */
  gateway?: string;
  /** A domain, or the URL under which clients reach the gateway through a proxy. */
  gatewayDomain?: string;
}

export interface OpenGateway extends Listener {
  endpoints: Endpoints;
  /** Takes the connections that other nodes' gateways open. */
  accept(socket: Socket): void;
}

/** Refuses at once what could not be served, and gives the function that opens the gateway. */
export function planGateway(options: GatewayOptions) {
  const { gateway, gatewayDomain = "localhost" } = options;
  if (gateway === undefined) return undefined;
  const address = parseAddress(gateway);
  if ("path" in address) throw invalid("--gateway takes HOST:PORT, such as 127.0.0.1:8080.");
  const isTls = usesTls(address) && (address.scheme === "https" || !!options.tlsCert);
  const secure = isTls
    ? tlsTransport(formatAddress(address), options, ["h2", "http/1.1"])
    : undefined;
  const originAt = originOf(gatewayDomain, isTls);
  const listensOnLoopback = isLoopback(address.host);

  return async (
    parts: ApiParts & GatewayNeeds,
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

    const relay = parts.fleet && new Relay(parts.fleet, listensOnLoopback);
    const settings = { endpoints, nodeToken, listensOnLoopback, relay };
    const gateway = new Gateway(parts, settings);
    const { connectionOf } = openApi({ ...parts, endpoints }, shutdown);
    const signIn = (given: string) => {
      const caller = isSameSecret(given, apiKey) ? E2B_KEY : parts.keys.callerWith(given);
      return caller && { connection: connectionOf(caller), isReadOnly: caller.readOnly };
    };
    const connection = connectionOf(SANDBOX_TOKEN);
    const isPublic = (range: Range) => isInternet(range, parts.network?.subnet.range);
    const find = (id: string) => parts.journal.read.findInstance(id)?.instance;
    // Replacing either key ends every token and ticket.
    const secret = key + apiKey;
    const tokenOf = accessTokens(
      apiKey,
      secret,
      (id) => find(id)?.project ?? parts.fleet?.needs.registry.projects.get(id.toUpperCase()),
    );
    const runningHere = () =>
      parts.journal.read.instances([InstanceState.RUNNING]).map((it) => it.instance);
    const e2b = { connection, endpoints, tokenOf, secret, signIn, isPublic, runningHere };
    const fallback = e2bHandler(e2b, shutdown.ended);
    const routeOf = portRouter(endpoints, tokenOf, find);
    const passOn =
      relay &&
      (async (call: Relayed) => {
        const instance = instanceIn(call.request, endpoints);
        return !!instance && relay.pass(call, instance);
      });
    accept = gatewayHandler({ gateway, routeOf, passOn, fallback }, shutdown);
    if (!isTls && !listensOnLoopback) {
      log.warn("the gateway has no TLS, so its tokens travel in the clear: give --tls-cert");
    }
    return { ...listener, endpoints, accept };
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
