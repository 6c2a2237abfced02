import { GUEST_PORT } from "../core/guest-layout.js";
import { type Grant, renderGrants, WEB_PORTS } from "./firewall-grants.js";
import { INNER_GATEWAY, renderInnerAddresses, SOURCE_PRIORITY } from "./inner-addresses.js";
import { hasFlag, RESTRICTED } from "./link-group.js";
import { PROXY_PORT, RELAY_PORT } from "./ports.js";
import { NODE_ADDRESSES, type Subnet } from "./subnet.js";
import { NEVER_OPEN, PRIVATE_RANGES } from "./walls.js";

/**
 * The walls set this bit of a packet's mark, and the latch (helper/latch.ts) asks for it. The latch
 * comes right after them, at priorities where other programs have no chain that could change it.
 */
export const CHECKED = 0x0800_0000;
export const LATCH_PRIORITIES = { prerouting: -153, forward: -3 };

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
  const own = renderGrants(grants, subnet.range);
  const isHostPort = `ip daddr { ${INNER_GATEWAY}, ${subnet.gateway} } ip saddr . tcp dport @host_ports`;
  // A guest that release 0.1.0 booted has the first addresses of the subnet as its resolvers.
  const nodeAddresses = `{ ${INNER_GATEWAY}, ${subnet.gateway}-${subnet.address(NODE_ADDRESSES)} }`;
  const isDns = `ip daddr ${nodeAddresses} meta l4proto { tcp, udp } th dport 53`;
  const isOffline = `${hasFlag("iifgroup", RESTRICTED)} ip saddr != @direct`;
  const isBeyondNode = `ip daddr != { ${INNER_GATEWAY}, ${subnet.cidr} }`;
  const forProxy = (verdict: string) => `ip saddr @mediated ${isDns} ${verdict}
    ip saddr @mediated ${isBeyondNode} tcp dport { ${WEB_PORTS} } ${verdict}
    ip saddr @wholly_mediated ${isBeyondNode} meta l4proto tcp ${verdict}`;
  const forRelay = (verdict: string) => `iifgroup & ${RESTRICTED} == 0 ${isDns} ${verdict}
    ip saddr @direct ${isDns} ${verdict}`;
  // The kernel would take such a connection up in the middle. It was cut by a pause, and either end may
  // have lost data since or been rolled back.
  const isForgotten = "tcp flags & (syn|rst) == 0 ct state new";
  const markChecked = `meta mark set meta mark | ${CHECKED}`;

  return `
add table inet ${table}
delete table inet ${table}
table inet ${table} {
  chain refuse {
    meta l4proto tcp reject with tcp reset
    reject
  }
  # A connection that is older than the instance's rules was never redirected, and cannot be now.
  chain to_proxy {
    ct status & (confirmed|dnat) == confirmed goto refuse
    accept
  }
  ${own.declarations}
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
    ${forProxy("goto to_proxy")}
    ${forRelay("accept")}
    ${isHostPort} accept
    ip daddr { ${NEVER_OPEN.join(", ")} } goto refuse
    fib daddr type broadcast goto refuse
    ip daddr ${nodeAddresses} goto refuse
    ip daddr ${subnet.cidr} meta l4proto { tcp, udp } th dport ${GUEST_PORT} goto refuse
    ${own.jump}
    ${isOffline} goto refuse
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
  # The relay knows no rules, and a guest may have kept a flow to it from before it had any.
  chain to_relay {
    type filter hook input priority filter
    ip saddr @mediated ip daddr ${subnet.gateway} meta l4proto { tcp, udp } th dport ${RELAY_PORT} goto refuse
  }
  chain redirect_to_host {
    type nat hook prerouting priority dstnat - 1
    iifname != ${links} accept
    ${forProxy(`dnat ip to ${subnet.gateway}:${PROXY_PORT}`)}
    ${forRelay(`dnat ip to ${subnet.gateway}:${RELAY_PORT}`)}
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
