import type { NetworkPolicy } from "../gen/barista/node/v1alpha1/node_pb.js";
import { NODE_ADDRESSES, type Subnet } from "./subnet.js";

/** Everything that is not the public internet. */
const PRIVATE_RANGES = [
  "0.0.0.0/8",
  "10.0.0.0/8",
  "100.64.0.0/10",
  "127.0.0.0/8",
  "169.254.0.0/16",
  "172.16.0.0/12",
  "192.0.0.0/24",
  "192.168.0.0/16",
  "198.18.0.0/15",
  "224.0.0.0/3",
];

export interface Grant {
  address: string;
  policy: NetworkPolicy;
}

export interface FirewallPlan {
  table: string;
  /** How the names of this node's links begin. */
  linkPrefix: string;
  subnet: Subnet;
  resolvers: string[];
  grants: Grant[];
}

/** An nft script that replaces the node's table in one step. */
export function renderFirewall({ table, linkPrefix, subnet, resolvers, grants }: FirewallPlan) {
  const links = `"${linkPrefix}*"`;
  const hostPorts = grants.flatMap(({ address, policy }) =>
    policy.allowHostPorts.map((port) => `${address} . ${port}`),
  );
  const isDns = "meta l4proto { tcp, udp } th dport 53";
  const isHostPort = `ip daddr ${subnet.gateway} ip saddr . tcp dport @host_ports`;
  // Every address answers, because a paused guest keeps the list that it was booted with.
  const dnsRules = Array.from({ length: resolvers.length && NODE_ADDRESSES }, (_, n) => ({
    match: `ip daddr ${subnet.address(n + 1)} ${isDns}`,
    resolver: resolvers[n % resolvers.length],
  }));

  return `
add table inet ${table}
delete table inet ${table}
table inet ${table} {
  set host_ports {
    type ipv4_addr . inet_service
    ${hostPorts.length > 0 ? `elements = { ${hostPorts.join(", ")} }` : ""}
  }
  chain refuse {
    meta l4proto tcp reject with tcp reset
    reject
  }
  # This runs before any address is translated, so it sees what the guest asked for.
  chain from_guests {
    type filter hook prerouting priority mangle
    iifname != ${links} accept
    meta nfproto ipv6 drop
    fib saddr . iif oif missing drop
    ct direction reply accept
    ${dnsRules.map(({ match }) => `${match} accept`).join("\n")}
    ${isHostPort} accept
    fib daddr type local goto refuse
    ip daddr ${subnet.cidr} goto refuse
    ip daddr { ${PRIVATE_RANGES.join(", ")} } goto refuse
  }
  chain to_guests {
    type filter hook forward priority filter
    oifname ${links} ct state != { established, related } drop
  }
  chain redirect_to_host {
    type nat hook prerouting priority dstnat - 1
    iifname != ${links} accept
    ${dnsRules.map(({ match, resolver }) => `${match} dnat ip to ${resolver}`).join("\n")}
    ${isHostPort} dnat ip to 127.0.0.1
  }
  # A resolver on loopback, such as systemd's, answers only questions that come from loopback.
  chain ask_from_loopback {
    type nat hook input priority 100
    iifname ${links} ip daddr 127.0.0.0/8 ${isDns} snat ip to 127.0.0.1
  }
  chain leave_as_host {
    type nat hook postrouting priority srcnat
    iifname ${links} masquerade
  }
  # The host's uplink may carry smaller packets than a guest's link.
  chain fit_uplink {
    type filter hook forward priority mangle
    iifname ${links} tcp flags syn tcp option maxseg size set rt mtu
    oifname ${links} tcp flags syn tcp option maxseg size set rt mtu
  }
}
`;
}
