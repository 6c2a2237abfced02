// The part of the firewall that differs from one instance to the next.
import type { NetworkPolicy } from "../gen/barista/node/v1alpha1/network_pb.js";
import { isClosed, type Mediation } from "./policy.js";
import { Range } from "./range.js";
import { openingOf } from "./walls.js";

export const WEB_PORTS = [80, 443];

export interface Grant {
  address: string;
  policy: NetworkPolicy;
  mediation?: Mediation;
}

/** The sets and chains that the walls refer to, and the rule that leads to an instance's own chain. */
export function renderGrants(grants: Grant[], subnet: Range) {
  const those = (isAmong: (grant: Grant) => unknown) =>
    grants.filter(isAmong).map(({ address }) => address);
  const hostPorts = grants.flatMap(({ address, policy }) =>
    policy.allowHostPorts.map((port) => `${address} . ${port}`),
  );
  const own = grants
    .map((grant) => ({ ...grant, rules: rulesFor(grant, subnet) }))
    .filter(({ rules }) => rules.length > 0)
    .map((it) => ({ ...it, chain: `nets_${it.address.replaceAll(".", "_")}` }));
  const jumps = own.map(({ address, chain }) => `${address} : jump ${chain}`);
  const declarations = [
    renderSet("host_ports", hostPorts, "ipv4_addr . inet_service"),
    renderSet(
      "mediated",
      those((it) => it.mediation),
    ),
    renderSet(
      "wholly_mediated",
      those((it) => it.mediation === "all"),
    ),
    // These reach the internet directly, although their links are marked as restricted.
    renderSet(
      "direct",
      those((it) => !isClosed(it.policy) && it.mediation !== "all"),
    ),
    ...own.map(({ chain, rules }) => `chain ${chain} {\n${rules.join("\n")}\n}`),
  ];
  return {
    declarations: declarations.join("\n"),
    jump: jumps.length > 0 ? `ip saddr vmap { ${jumps.join(", ")} }` : "",
  };
}

function rulesFor({ policy, mediation }: Grant, subnet: Range): string[] {
  return [
    // QUIC would pass the proxy by. Refused, it falls back on TCP at once.
    ...(mediation ? ["udp dport 443 goto refuse"] : []),
    ...policy.denyNets.map((net) => `ip daddr ${Range.parse(net)} goto refuse`),
    ...policy.allowNets.map((net) => {
      const { range, spared, opensHost } = openingOf(net, subnet);
      return [
        `ip daddr ${range}`,
        ...spared.map((special) => `ip daddr != ${special}`),
        opensHost ? "accept" : "fib daddr type != local accept",
      ].join(" ");
    }),
  ];
}

function renderSet(name: string, elements: string[], type = "ipv4_addr"): string {
  const content = elements.length > 0 ? `elements = { ${elements.join(", ")} }` : "";
  return `set ${name} {\ntype ${type}\n${content}\n}`;
}
