// The rules that have the egress proxy change a request's headers.
import { createHash } from "node:crypto";
import { invalid } from "../core/errors.js";
import { FRAMING, HOP_BY_HOP } from "../core/http-headers.js";
import type { HeaderRule, NetworkPolicy } from "../gen/barista/node/v1alpha1/network_pb.js";
import { checkedDomain } from "./domains.js";

const MAX_HEADER_VALUE_LENGTH = 8192;
/** Where a header's value names a secret. */
export const SECRET_REFERENCE = /\$\{(\w+)\}/g;
export const PLACEHOLDER = /barista_secret_[\da-f]{32}/g;

export function checkVariable(name: string): void {
  if (/^[A-Za-z_]\w{0,127}$/.test(name) && name !== "__proto__") return;
  // This may be a value that was typed in the name's place.
  throw invalid(
    "A secret and its variable are named with up to 128 letters, digits and underscores, as in API_KEY.",
  );
}

/** It depends on the variable alone, so saved memory has the right one for any secret on any node. */
export function placeholderOf(variable: string): string {
  return `barista_secret_${createHash("sha256").update(variable).digest("hex").slice(0, 32)}`;
}

/** The variables that an instance's processes get for its secrets. */
export function placeholdersOf(network: NetworkPolicy | undefined): Record<string, string> {
  const variables = Object.keys(network?.secrets ?? {});
  return Object.fromEntries(variables.map((variable) => [variable, placeholderOf(variable)]));
}

export function secretsIn({ value }: HeaderRule): string[] {
  return Array.from(value.matchAll(SECRET_REFERENCE), ([, name = ""]) => name);
}

export function secretsNamedBy({ secrets, headers }: NetworkPolicy): string[] {
  return [...new Set([...Object.values(secrets), ...headers.flatMap(secretsIn)])];
}

export function changesHeaders(network: NetworkPolicy | undefined): boolean {
  return !!network && network.headers.length + Object.keys(network.secrets).length > 0;
}

export function checkedHeaderRule(rule: HeaderRule): HeaderRule {
  const [name, value] = [rule.name.trim().toLowerCase(), rule.value.trim()];
  if (!/^[\w-]{1,128}$/.test(name) || ["host", ...FRAMING, ...HOP_BY_HOP].includes(name))
    throw invalid(`A rule cannot set the header ${JSON.stringify(name.slice(0, 100))}.`);
  if (value.length > MAX_HEADER_VALUE_LENGTH || !/^[ -~]+$/.test(value)) {
    throw invalid(
      `The value of the header ${name} must be one line of 1 to ${MAX_HEADER_VALUE_LENGTH} printable ASCII characters.`,
    );
  }
  return { ...rule, domain: checkedDomain(rule.domain), name, value };
}
