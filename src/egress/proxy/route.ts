// What an instance's rules say of one lookup or one connection.
import type { InstanceRules } from "../../gen/barista/egress/v1/egress_pb.js";
import type { NetworkPolicy } from "../../gen/barista/node/v1alpha1/network_pb.js";
import { matchesAny } from "../../network/domains.js";
import { WEB_PORTS } from "../../network/firewall-grants.js";
import { isClosed } from "../../network/policy.js";
import { DNS_PORT } from "../../network/ports.js";
import type { Standing } from "../../network/walls.js";
import type { Opening } from "./opening.js";

export type Rules = InstanceRules & { network: NetworkPolicy };

/** The rules do not allow it. The message says why, to the guest and to `barista connections`. */
export class Refusal extends Error {}

export interface Attempt extends Opening {
  /** What the guest has dialled. */
  address: string;
  port: number;
  /** The name whose lookup gave the guest that address, if one did. */
  lookedUpAs: string;
}

/**
 * `address` joins the guest to what it has dialled. `name` joins it to what the host finds for the name,
 * so that claiming an allowed name opens no other address. `decrypt` does that with two TLS connections.
 */
export type Route = "address" | "name" | "decrypt";

export function checkName(network: NetworkPolicy, name: string): void {
  checkNotDenied(network, name);
  if (isAllowed(network, name)) return;
  throw new Refusal(`${name} is not among the allowed domains. --allow-domain ${name} opens it.`);
}

/** `standing` is that of the address that the guest has dialled. */
export function routeOf(rules: Rules, attempt: Attempt, standing: Standing): Route {
  const { network } = rules;
  const { protocol, name, address, port, lookedUpAs } = attempt;
  checkNotDenied(network, name || lookedUpAs);
  if (standing === "denied") checkAddress(address, standing);
  if (protocol === "tls" && isAllowed(network, name) && hasHeadersFor(rules, name))
    return "decrypt";
  if (standing === "opened" || (standing === "public" && !isClosed(network))) return "address";
  if (name) {
    checkName(network, name);
    return "name";
  }
  checkAddress(address, standing);
  // Many sites share one address, so the web's protocols and ports must name theirs. A name server
  // at an allowed address would pass any question on.
  const mayBeNameless = protocol === "tcp" && ![...WEB_PORTS, DNS_PORT].includes(port);
  if (mayBeNameless && isAllowed(network, lookedUpAs)) return "address";
  throw new Refusal(
    `The connection names no allowed domain. --allow-net ${address} opens the address.`,
  );
}

/** Refuses an address that no name may lead to. */
export function checkAddress(address: string, standing: Standing): void {
  if (standing === "denied") throw new Refusal(`${address} is in a range of --deny-net.`);
  if (standing === "never") throw new Refusal(`${address} is loopback, reserved or an instance's.`);
  if (standing !== "private") return;
  throw new Refusal(`${address} is private or the host's own. --allow-net ${address} opens it.`);
}

function checkNotDenied({ denyDomains }: NetworkPolicy, name: string): void {
  if (matchesAny(denyDomains, name)) throw new Refusal(`${name} is denied by --deny-domain.`);
}

export function isAllowed(network: NetworkPolicy, name: string): boolean {
  return !isClosed(network) || matchesAny(network.allowDomains, name);
}

function hasHeadersFor({ network, secrets }: Rules, name: string): boolean {
  const withPlaceholders = Object.values(network.secrets).flatMap(
    (it) => secrets[it]?.domains ?? [],
  );
  return matchesAny([...withPlaceholders, ...network.headers.map(({ domain }) => domain)], name);
}
