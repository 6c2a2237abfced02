// Makes the proxy's own connections, directly or through the host's upstream proxy.
import { once } from "node:events";
import { request } from "node:http";
import { connect, type Socket } from "node:net";
import {
  connect as connectTls,
  createSecureContext,
  rootCertificates,
  type SecureContext,
} from "node:tls";
import { withDeadline } from "../../core/deadline.js";
import { messageOf } from "../../core/errors.js";
import { opened } from "../../core/opened.js";
import type { ProxySettings } from "../../gen/barista/egress/v1/egress_pb.js";
import type { NetworkPolicy } from "../../gen/barista/node/v1alpha1/network_pb.js";
import { Range } from "../../network/range.js";
import { isInternet, type Standing, standingOf } from "../../network/walls.js";
import type { Lookups } from "./lookups.js";
import { checkAddress } from "./route.js";

const CONNECT_TIMEOUT_MS = 30_000;
/** For each of a name's addresses but the last. */
const FAILOVER_MS = 5000;
const MAX_TRIED_ADDRESSES = 4;

/** A place that the rules allow. Without an address, the upstream proxy resolves the name. */
export interface Target {
  name: string;
  addresses: string[];
  port: number;
  isProxied: boolean;
}

export class Dialler {
  readonly #subnet: Range;
  readonly #upstream: URL | undefined;
  readonly #trust: SecureContext;

  constructor(
    { cidr, upstreamProxy, trusted }: ProxySettings,
    private readonly lookups: Lookups,
  ) {
    this.#subnet = Range.parse(cidr);
    this.#upstream = upstreamProxy ? new URL(upstreamProxy) : undefined;
    this.#trust = createSecureContext({ ca: [...rootCertificates, ...trusted] });
  }

  standingOf(address: string, network: NetworkPolicy): Promise<Standing> {
    return standingOf(address, network, this.#subnet);
  }

  /** Resolves the name on the host. Any of its addresses may be one that the walls keep guests from. */
  async findByName(name: string, port: number, network: NetworkPolicy): Promise<Target> {
    const found = (await this.lookups.addressesOf(name)).slice(0, MAX_TRIED_ADDRESSES);
    if (found.length === 0 && !this.#upstream) throw new Error(`${name} has no IPv4 address.`);
    return this.check({ name, addresses: found, port }, network);
  }

  async check(target: Omit<Target, "isProxied">, network: NetworkPolicy): Promise<Target> {
    let isPublic = true;
    for (const address of target.addresses) {
      checkAddress(address, await this.standingOf(address, network));
      isPublic &&= await isInternet(Range.parse(address));
    }
    return { ...target, isProxied: isPublic && !!this.#upstream };
  }

  connect(target: Target, signal: AbortSignal): Promise<Socket> {
    return withDeadline(CONNECT_TIMEOUT_MS, signal, (deadline) =>
      target.isProxied ? this.#tunnel(target, deadline) : connectToAny(target, deadline),
    );
  }

  /** Fails unless the host has a certificate for the name that the node's host trusts. */
  async connectTls(target: Target, signal: AbortSignal): Promise<Socket> {
    const socket = await this.connect(target, signal);
    const secure = connectTls({
      socket,
      servername: target.name,
      secureContext: this.#trust,
      rejectUnauthorized: true,
      ALPNProtocols: ["http/1.1"],
    }).on("error", () => {});
    return withDeadline(CONNECT_TIMEOUT_MS, signal, (deadline) =>
      opened(secure, "secureConnect", deadline),
    ).catch((error) => {
      throw new Error(`TLS to ${target.name} failed, so nothing was sent (${messageOf(error)}).`);
    });
  }

  /** How to ask the upstream proxy. Most serve plain HTTP only as a request for a whole URL. */
  upstreamRequest() {
    const { hostname = "", port = "", username = "", password = "" } = this.#upstream ?? {};
    const login = Buffer.from([username, password].map(decodeURIComponent).join(":"));
    const headers = username ? { "proxy-authorization": `Basic ${login.toString("base64")}` } : {};
    return { host: hostname.replace(/^\[|\]$/g, ""), port: Number(port || 80), headers };
  }

  async #tunnel({ name, addresses, port }: Target, signal: AbortSignal): Promise<Socket> {
    const { headers, ...proxy } = this.upstreamRequest();
    const path = `${name || addresses[0]}:${port}`;
    const asking = request({
      ...proxy,
      method: "CONNECT",
      path,
      headers: { ...headers, host: path },
      agent: false,
    });
    try {
      const [answer, socket, head] = await once(asking.on("error", () => {}).end(), "connect", {
        signal,
      });
      socket
        .on("error", () => {})
        .setNoDelay()
        .unshift(head);
      if (answer.statusCode === 200) return Object.assign(socket, { allowHalfOpen: true });
      socket.destroy();
      throw new Error(`it answered ${answer.statusCode}`);
    } catch (error) {
      asking.destroy();
      throw new Error(`The host's upstream proxy did not reach ${path} (${messageOf(error)}).`);
    }
  }
}

async function connectToAny({ addresses, port }: Target, signal: AbortSignal): Promise<Socket> {
  const [host, ...rest] = addresses;
  const attempt = (patience: AbortSignal) =>
    opened(
      connect({ host, port, noDelay: true, allowHalfOpen: true }).on("error", () => {}),
      "connect",
      patience,
    );
  if (!host) throw new Error("There is no address to connect to.");
  if (rest.length === 0) return attempt(signal);
  return withDeadline(FAILOVER_MS, signal, attempt).catch(() => {
    signal.throwIfAborted();
    return connectToAny({ name: "", addresses: rest, port, isProxied: false }, signal);
  });
}
