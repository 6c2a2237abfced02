import { GUEST_PORT } from "../core/guest-layout.js";
import type { NetworkPolicy } from "../gen/barista/node/v1alpha1/node_pb.js";
import { NEVER_OPEN, ruleFor } from "./allowed-nets.js";
import { RELAY_PORT } from "./helper/settings.js";
import { INNER_GATEWAY, renderInnerAddresses, SOURCE_PRIORITY } from "./inner-addresses.js";
import { hasFlag, OFFLINE } from "./link-group.js";
import { NODE_ADDRESSES, type Subnet } from "./subnet.js";

/**
 * The walls set this bit of a packet's mark, and the latch (helper/latch.ts) asks for it. The latch
 * comes right after them, at priorities where other programs have no chain that could change it.
 */
export const CHECKED = 0x0800_0000;
export const LATCH_PRIORITIES = { prerouting: -153, forward: -3 };

/** With NEVER_OPEN, everything that is not the public internet. */
const PRIVATE_RANGES = [
  "10.0.0.0/8",
  "100.64.0.0/10",
  // Azure serves its platform's secrets on this public address.
  "168.63.129.16/32",
  "169.254.0.0/16",
  "172.16.0.0/12",
  "192.0.0.0/24",
  "192.168.0.0/16",
  "198.18.0.0/15",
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
  grants: Grant[];
}

/** An nft script that replaces the node's table in one step. */
export function renderFirewall({ table, linkPrefix, subnet, grants }: FirewallPlan) {
  const links = `"${linkPrefix}*"`;
  const hostPorts = grants.flatMap(({ address, policy }) =>
    policy.allowHostPorts.map((port) => `${address} . ${port}`),
  );
  const isHostPort = `ip daddr { ${INNER_GATEWAY}, ${subnet.gateway} } ip saddr . tcp dport @host_ports`;
  // A guest that release 0.1.0 booted has the first addresses of the subnet as its resolvers.
  const nodeAddresses = `{ ${INNER_GATEWAY}, ${subnet.gateway}-${subnet.address(NODE_ADDRESSES)} }`;
  const isDns = `iifgroup & ${OFFLINE} == 0 ip daddr ${nodeAddresses} meta l4proto { tcp, udp } th dport 53`;
  // The kernel would take such a connection up in the middle. It was cut by a pause, and either end may
  // have lost data since or been rolled back.
  const isForgotten = "tcp flags & (syn|rst) == 0 ct state new";
  const markChecked = `meta mark set meta mark | ${CHECKED}`;
  const withNets = grants
    .filter(({ address, policy }) => address && policy.allowNets.length > 0)
    .map(({ address, policy }) => ({
      address,
      chain: `nets_${address.replaceAll(".", "_")}`,
      rules: policy.allowNets.map((net) => ruleFor(net, subnet.range)),
    }));
  const jumps = withNets.map(({ address, chain }) => `${address} : jump ${chain}`);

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
  ${withNets.map(({ chain, rules }) => `chain ${chain} {\n${rules.join("\n")}\n}`).join("\n")}
  ${renderInnerAddresses(linkPrefix, subnet)}
  # This runs before fragments are joined and connections are tracked, so a forged packet cannot disturb another's.
  chain check_source {
    type filter hook prerouting priority ${SOURCE_PRIORITY + 1}
    iifname != ${links} accept
    meta nfproto ipv6 drop
    fib saddr . iif oif missing drop
  }
  # This runs before any destination is translated, so it sees what the guest asked for.
  chain from_guests {
    type filter hook prerouting priority ${LATCH_PRIORITIES.prerouting - 1}
    iifname != ${links} accept
    ${markChecked}
    ct direction reply ct state established accept
    ${isForgotten} goto refuse
    ${isDns} accept
    ${isHostPort} accept
    ip daddr { ${NEVER_OPEN.join(", ")} } goto refuse
    fib daddr type broadcast goto refuse
    ip daddr ${nodeAddresses} goto refuse
    ip daddr ${subnet.cidr} meta l4proto { tcp, udp } th dport ${GUEST_PORT} goto refuse
    ${jumps.length > 0 ? `ip saddr vmap { ${jumps.join(", ")} }` : ""}
    ${hasFlag("iifgroup", OFFLINE)} goto refuse
    fib daddr type local goto refuse
    ip daddr ${subnet.cidr} goto refuse
    ip daddr { ${PRIVATE_RANGES.join(", ")} } goto refuse
  }
  chain to_guests {
    type filter hook forward priority ${LATCH_PRIORITIES.forward - 1}
    oifname != ${links} accept
    ${markChecked}
    iifname != ${links} ct state != { established, related } drop
  }
  chain from_host {
    type filter hook output priority filter
    oifname ${links} ${isForgotten} goto refuse
  }
  chain redirect_to_host {
    type nat hook prerouting priority dstnat - 1
    iifname != ${links} accept
    ${isDns} dnat ip to ${subnet.gateway}:${RELAY_PORT}
    ${isHostPort} dnat ip to 127.0.0.1
  }
  chain leave_as_host {
    type nat hook postrouting priority srcnat
    iifname ${links} oifname != ${links} masquerade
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
