import { invalid } from "../core/errors.js";

export interface HeaderOptions {
  /** A name, or `*.example.com`. */
  domain: string;
  name: string;
  /** `${NAME}` stands for the project's secret of that name. */
  value: string;
}

/** What an instance may reach. A deny comes before an allow. */
export interface NetworkOptions {
  /** `none` blocks the internet and DNS. What the other options allow stays open. */
  network?: "default" | "none";
  /** TCP ports on the host's loopback that the instance reaches as `host.barista.internal`. */
  allowHostPorts?: number[];
  /** Private IPv4 ranges or addresses, such as `10.0.0.0/8`, that the firewall lets it reach. */
  allowNets?: string[];
  /** Names such as `api.example.com` or `*.example.org`. With any, the rest of the internet is closed. */
  allowDomains?: string[];
  denyDomains?: string[];
  denyNets?: string[];
  /**
   * The project's secrets to use, each through a variable that holds a placeholder. Give their names, or
   * a secret's name for each variable.
   */
  secrets?: string[] | Record<string, string>;
  /** Headers to set on its HTTPS requests. */
  headers?: HeaderOptions[];
}

/**
 * For a fork or an update. Each list adds to the one that is there, and an empty list drops that one.
 * `network` opens or closes the whole internet, and so drops the earlier `allowDomains`.
 */
export interface NetworkChangeOptions extends NetworkOptions {
  /** Drops the host ports, the ranges and the domains that are allowed. The default is false. */
  resetAllowed?: boolean;
  /** Drops single rules, each by its domain, range, host port, variable or `DOMAIN=HEADER`. */
  removeRules?: string[];
}

export function networkPolicy(options: NetworkOptions) {
  const {
    network = "default",
    secrets,
    allowHostPorts,
    allowNets,
    allowDomains,
    denyDomains,
    denyNets,
    headers,
  } = options;
  // A misspelt "none" must not leave the internet open.
  if (network !== "default" && network !== "none") {
    throw invalid(`network is ${JSON.stringify(network)}, and must be "default" or "none".`);
  }
  return {
    ...{ allowHostPorts, allowNets, allowDomains, denyDomains, denyNets, headers },
    none: network === "none",
    secrets: Array.isArray(secrets) ? Object.fromEntries(secrets.map((it) => [it, it])) : secrets,
  };
}

/** The part of a request that changes a network. It is empty if the options change nothing. */
export function networkChange(options: NetworkChangeOptions) {
  const { resetAllowed, removeRules } = options;
  const network = networkPolicy(options);
  const isEmpty = (given: object | undefined) => given && Object.keys(given).length === 0;
  const replaces = {
    none: options.network !== undefined,
    allow_host_ports: resetAllowed || isEmpty(network.allowHostPorts),
    allow_nets: resetAllowed || isEmpty(network.allowNets),
    allow_domains: resetAllowed || isEmpty(network.allowDomains),
    deny_domains: isEmpty(network.denyDomains),
    deny_nets: isEmpty(network.denyNets),
    secrets: isEmpty(network.secrets),
    headers: isEmpty(network.headers),
  };
  const paths = Object.entries(replaces).flatMap(([path, isSo]) => (isSo ? path : []));
  const isChange = paths.length > 0 || Object.values(network).some(Boolean);
  return { removeRules, ...(isChange && { network, networkMask: { paths } }) };
}
