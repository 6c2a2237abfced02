// Puts secrets into a request's headers, and takes them out of the answer's.
import type { OutgoingHttpHeaders } from "node:http";
import { MAX_HEADER_BYTES } from "../../core/http-headers.js";
import { matchesAny } from "../../network/domains.js";
import {
  PLACEHOLDER,
  placeholderOf,
  SECRET_REFERENCE,
  secretsIn,
} from "../../network/secret-rules.js";
import { Refusal, type Rules } from "./route.js";

/** A shorter value would be found in answers that do not quote it. */
const MIN_HIDDEN_LENGTH = 8;
const BASIC = /^(basic +)([a-z\d+/]+=*)$/i;
/**
 * The guest chooses a request's headers. A server may quote any other in the body of an error, and an
 * object store keeps those with "meta", which would give the guest the value.
 */
const CARRIES_CREDENTIAL =
  /^(?!.*(meta|idempoten))(authorization|cookie|.*(api[-_]?key|subscription-key|secret|token))$/;

export interface Swapped {
  headers: OutgoingHttpHeaders;
  /** Takes the values out of a header of the answer. */
  hide(text: string): string;
}

/** `name` is the host whose certificate the proxy verifies. */
export function swapIn(rules: Rules, name: string, given: OutgoingHttpHeaders): Swapped {
  /** By value, what the guest may see in its place. */
  const standIns = new Map<string, string>();
  let addedBytes = 0;

  function reveal(secretName: string): string | undefined {
    const secret = Object.hasOwn(rules.secrets, secretName) ? rules.secrets[secretName] : undefined;
    return secret && matchesAny(secret.domains, name) ? secret.value : undefined;
  }
  function use(value: string | undefined, standIn: string): string {
    if (value === undefined) return standIn;
    addedBytes += value.length;
    if (addedBytes > MAX_HEADER_BYTES)
      throw new Refusal(`Its secrets would add over ${MAX_HEADER_BYTES} bytes to the request.`);
    if (value.length >= MIN_HIDDEN_LENGTH) standIns.set(value, standIn);
    return value;
  }
  const secretNames = new Map(
    Object.entries(rules.network.secrets).map(([variable, it]) => [placeholderOf(variable), it]),
  );
  for (const [placeholder, secretName] of secretNames) {
    const value = reveal(secretName) ?? "";
    if (value.length >= MIN_HIDDEN_LENGTH) standIns.set(value, placeholder);
  }
  const swap = (text: string) =>
    text.replace(PLACEHOLDER, (it) => use(reveal(secretNames.get(it) ?? ""), it));

  /** git and many others send their token as Basic authentication, which is base64. */
  function swapValue(text: string): string {
    const [, scheme, encoded] = BASIC.exec(text) ?? [];
    if (!encoded) return swap(text);
    const login = Buffer.from(encoded, "base64").toString("latin1");
    const swapped = swap(login);
    if (swapped === login) return text;
    return scheme + use(Buffer.from(swapped, "latin1").toString("base64"), encoded);
  }

  const headers = { ...given };
  for (const [header, value] of Object.entries(given)) {
    if (typeof value === "string" && CARRIES_CREDENTIAL.test(header))
      headers[header] = swapValue(value);
  }
  for (const rule of rules.network.headers.filter(({ domain }) => matchesAny([domain], name))) {
    if (secretsIn(rule).some((it) => reveal(it) === undefined)) continue;
    headers[rule.name] = rule.value.replace(SECRET_REFERENCE, (_, it) =>
      use(reveal(it), placeholderOf(it)),
    );
  }
  return { headers, hide: hiderOf(standIns) };
}

/** It replaces in one pass, since one value may be a part of what stands in for another. */
function hiderOf(standIns: Map<string, string>): Swapped["hide"] {
  const values = [...standIns.keys()].sort((a, b) => b.length - a.length);
  return (text) => {
    const quoted = values.filter((value) => text.includes(value));
    if (quoted.length === 0) return text;
    const anyValue = RegExp(quoted.map((it) => it.replace(/\W/g, "\\$&")).join("|"), "g");
    return text.replace(anyValue, (value) => standIns.get(value) ?? "");
  };
}
