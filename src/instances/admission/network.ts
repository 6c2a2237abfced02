// The network policies that an instance may have, and how a fork or an update changes one.
import { create } from "@bufbuild/protobuf";
import { invalid } from "../../core/errors.js";
import type { Caller } from "../../gen/barista/journal/v1/journal_pb.js";
import {
  type HeaderRule,
  type NetworkPolicy,
  NetworkPolicySchema,
} from "../../gen/barista/node/v1alpha1/network_pb.js";
import type { ForkInstanceRequest } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Queries } from "../../journal/queries.js";
import { checkedDomains } from "../../network/domains.js";
import { Range } from "../../network/range.js";
import { checkedHeaderRule, checkVariable, secretsNamedBy } from "../../network/secret-rules.js";
import { NEVER_OPEN } from "../../network/walls.js";
import { checkLifted } from "../../projects/privileges.js";
import { requireSecret } from "../../projects/secret-store.js";

const MAX_HOST_PORTS = 256;
const MAX_NETS = 64;
const MAX_SECRETS = 64;
const MAX_HEADERS = 64;

export type NetworkChange = Pick<ForkInstanceRequest, "network" | "networkMask" | "removeRules">;

const keyOf = ({ domain, name }: HeaderRule) => `${domain}=${name}`;

/** Refuses what the node could not honour, and gives the policy as it is stored. Ranges may overlap. */
export function checkedNetwork(network: NetworkPolicy): NetworkPolicy {
  const allowHostPorts = [...new Set(network.allowHostPorts)];
  if (
    allowHostPorts.length > MAX_HOST_PORTS ||
    allowHostPorts.some((it) => it < 1 || it > 65_535)
  ) {
    throw invalid(`Allow at most ${MAX_HOST_PORTS} host ports, each from 1 to 65535.`);
  }
  const [allowNets, denyNets] = [checkedNets(network.allowNets), checkedNets(network.denyNets)];
  const unopenable = allowNets
    .map(Range.parse)
    .find((range) => NEVER_OPEN.some((it) => it.holds(range)));
  if (unopenable) {
    throw invalid(
      `${unopenable} is loopback, multicast or reserved, and cannot be allowed. For a port on the host's loopback, use --allow-host.`,
    );
  }
  // Of two rules for one header, the later one counts.
  const headers = new Map(network.headers.map(checkedHeaderRule).map((it) => [keyOf(it), it]));
  const secrets = Object.entries(network.secrets);
  if (secrets.length > MAX_SECRETS || headers.size > MAX_HEADERS)
    throw invalid(
      `An instance has at most ${MAX_SECRETS} secrets and ${MAX_HEADERS} header rules.`,
    );
  secrets.flat().forEach(checkVariable);
  return {
    ...network,
    ...{ allowHostPorts, allowNets, denyNets, headers: [...headers.values()] },
    allowDomains: checkedDomains(network.allowDomains),
    denyDomains: checkedDomains(network.denyDomains),
  };
}

function checkedNets(typed: string[]): string[] {
  const nets = new Map(typed.map((net) => [String(Range.parse(net)), net.trim()]));
  if (nets.size <= MAX_NETS) return [...nets.values()];
  throw invalid(`Give at most ${MAX_NETS} ranges. Join some of them.`);
}

/** A request may name only secrets that are there. One that is inherited may have been removed since. */
export function checkSecretsExist(
  read: Queries,
  project: string,
  given: NetworkPolicy | undefined,
): void {
  for (const name of given ? secretsNamedBy(given) : []) requireSecret(read, project, name);
}

export function isChange({ network, networkMask, removeRules }: NetworkChange): boolean {
  return !!network || !!networkMask?.paths.length || removeRules.length > 0;
}

/** The change adds to the earlier policy, and replaces only the fields that its mask names. */
export function changedNetwork(
  earlier: NetworkPolicy | undefined,
  change: NetworkChange,
  caller: Caller | undefined,
) {
  if (!isChange(change)) return earlier;
  const given = change.network ?? create(NetworkPolicySchema);
  const replaced = (change.networkMask?.paths ?? []).map(fieldNamed);
  const opens = replaced.includes("none") && !given.none;
  if (replaced.includes("none")) replaced.push("allowDomains");
  const left = change.removeRules.reduce(without, earlier ?? create(NetworkPolicySchema));
  const kept = create(
    NetworkPolicySchema,
    Object.fromEntries(
      Object.entries(left).filter(([name]) => !["$typeName", ...replaced].includes(name)),
    ),
  );
  const allowDomains = [...kept.allowDomains, ...given.allowDomains];
  // Taking the last allowed domain away must not open all others.
  const staysClosed = !opens && !!earlier?.allowDomains.length && allowDomains.length === 0;
  const changed = checkedNetwork({
    ...given,
    none: kept.none || given.none || staysClosed,
    allowDomains,
    allowHostPorts: [...kept.allowHostPorts, ...given.allowHostPorts],
    allowNets: [...kept.allowNets, ...given.allowNets],
    denyDomains: [...kept.denyDomains, ...given.denyDomains],
    denyNets: [...kept.denyNets, ...given.denyNets],
    secrets: { ...kept.secrets, ...given.secrets },
    headers: [...kept.headers, ...given.headers],
  });
  const lifted = earlier?.denyNets.filter((it) => !changed.denyNets.includes(it)) ?? [];
  if (caller) checkLifted(caller, lifted, changed);
  return changed;
}

/** A slip of the finger must not leave a rule in place that its owner believes to be gone. */
function without(network: NetworkPolicy, typed: string): NetworkPolicy {
  const plain = (text: string) =>
    text
      .trim()
      .toLowerCase()
      .replace(/\.$|\/32$/, "");
  const isOther = (rule: string | number) => plain(String(rule)) !== plain(typed);
  const left = {
    ...network,
    allowHostPorts: network.allowHostPorts.filter(isOther),
    allowNets: network.allowNets.filter(isOther),
    allowDomains: network.allowDomains.filter(isOther),
    denyDomains: network.denyDomains.filter(isOther),
    denyNets: network.denyNets.filter(isOther),
    secrets: Object.fromEntries(
      Object.entries(network.secrets).filter(([it]) => it !== typed.trim()),
    ),
    headers: network.headers.filter((rule) => isOther(keyOf(rule))),
  };
  if (JSON.stringify(left) !== JSON.stringify(network)) return left;
  throw invalid(
    `There is no rule ${JSON.stringify(typed.slice(0, 100))} to remove. "barista get" shows the rules.`,
  );
}

function fieldNamed(path: string): string {
  const { fields } = NetworkPolicySchema;
  const field = fields.find(({ name }) => name === path.replace(/^network\./, ""));
  if (field) return field.localName;
  const names = fields.map(({ name }) => name).join(", ");
  throw invalid(`"${path}" cannot be in network_mask. The network has ${names}.`);
}
