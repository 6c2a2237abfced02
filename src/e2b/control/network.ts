// E2B's network rules as the node's. There an allow comes before a deny, and here after it.
import { Code } from "@connectrpc/connect";
import { invalid } from "../../core/errors.js";
import type { NetworkPolicy } from "../../gen/barista/node/v1alpha1/network_pb.js";
import { Range } from "../../network/range.js";
import type { Adapter } from "../adapter.js";
import { refusal } from "../errors.js";
import type { NetworkBody } from "./requests.js";
import { secretsAsE2bs, secretsAsOurs } from "./secrets.js";

const EVERYWHERE = "0.0.0.0/0";
/** The fields of the node's policy that a body stands for. */
export const EGRESS_FIELDS = ["none", "allow_domains", "allow_nets", "deny_nets", "headers"];

const isRange = (text: string) => /^[\d./]+$|:/.test(text.trim());

export async function networkFor(adapter: Adapter, body: NetworkBody) {
  const { allowOut = [], denyOut = [], dnsServers = [], rules = {} } = body;
  const named = denyOut.find((it) => !isRange(it));
  if (named) throw invalid(`denyOut takes addresses and ranges, and "${named}" is none.`);
  const headers = [];
  for (const [domain, transforms] of Object.entries(rules)) {
    for (const [name, value] of transforms.flatMap((it) =>
      Object.entries(it.transform?.headers ?? {}),
    ))
      headers.push({ domain, name, value: await secretsAsOurs(adapter, value) });
  }

  const allowDomains = allowOut.filter((it) => !isRange(it));
  const allowed = [...allowOut.filter(isRange), ...(allowDomains.length > 0 ? dnsServers : [])].map(
    Range.parse,
  );
  const denied = denyOut.map(Range.parse);
  if (allowed.some(({ prefix }) => prefix === 0)) return { none: false, headers };
  const isClosed =
    body.allow_internet_access === false ||
    denied.some(({ prefix }) => prefix === 0) ||
    allowDomains.length > 0 ||
    (allowed.length > 0 && denied.length === 0);
  if (!isClosed)
    return {
      none: false,
      headers,
      denyNets: denied.flatMap((it) => without(it, allowed)).map(String),
    };
  for (const range of allowed) {
    if (await adapter.isPublic(range)) continue;
    throw refusal(
      Code.PermissionDenied,
      `${range} is not all on the internet, and this API opens nothing else.`,
    );
  }
  return { none: true, headers, allowDomains, allowNets: allowed.map(String) };
}

/** The parts of a range that none of the holes has. */
function without(range: Range, holes: Range[]): Range[] {
  if (holes.some((it) => it.holds(range))) return [];
  if (!holes.some((it) => range.holds(it))) return [range];
  return [0, range.size / 2].flatMap((at) =>
    without(Range.parse(`${range.address(at)}/${range.prefix + 1}`), holes),
  );
}

/** What `getInfo` shows. It leaves out what is empty. */
export function egressInfo(network: NetworkPolicy | undefined) {
  if (!network) return {};
  const allowOut = [
    ...network.allowDomains,
    ...network.allowNets.map((it) => it.replace(/\/32$/, "")),
  ];
  const isClosed = network.none || network.allowDomains.length > 0;
  const denyOut = isClosed ? [EVERYWHERE] : network.denyNets.map((it) => it.replace(/\/32$/, ""));
  const rules = new Map<string, Record<string, string>>();
  for (const { domain, name, value } of network.headers)
    rules.set(domain, { ...rules.get(domain), [name]: secretsAsE2bs(value) });
  const transforms = [...rules].map(([domain, headers]) => [domain, [{ transform: { headers } }]]);
  return {
    allowOut: allowOut.length > 0 ? allowOut : undefined,
    denyOut: denyOut.length > 0 ? denyOut : undefined,
    rules: rules.size > 0 ? Object.fromEntries(transforms) : undefined,
  };
}
