// A domain in a rule is one name, or `*.` and a name for all that lie below it.
import { domainToASCII } from "node:url";
import { invalid } from "../core/errors.js";

const MAX_DOMAINS = 256;
const MAX_NAME_LENGTH = 253;
const LABEL = /^[a-z\d_-]{1,63}$/;
/** Many programs read 127.1 and 0x7f000001 as addresses too. */
const ENDS_IN_NUMBER = /(^|\.)(\d+|0x[\da-f]*)$/;

/** The name in the form that rules are matched against, or "" if it is no name. */
export function hostName(text: string): string {
  const name = text.toLowerCase().replace(/\.$/, "");
  const isName = name.length <= MAX_NAME_LENGTH && name.split(".").every((it) => LABEL.test(it));
  return isName && !ENDS_IN_NUMBER.test(name) ? name : "";
}

export function matchesAny(domains: string[], name: string): boolean {
  return domains.some((it) => (it.startsWith("*.") ? name.endsWith(it.slice(1)) : name === it));
}

/** The domains as they are stored. */
export function checkedDomains(typed: string[]): string[] {
  const domains = [...new Set(typed.map(checkedDomain))];
  if (domains.length <= MAX_DOMAINS) return domains;
  throw invalid(`Give at most ${MAX_DOMAINS} domains. Use *.example.com for many below one.`);
}

export function checkedDomain(typed: string): string {
  const text = typed.trim();
  const wildcard = text.startsWith("*.") ? "*." : "";
  const rest = text.slice(wildcard.length);
  // This would drop a path or a port without a word.
  const name = /[/:?#\\\s]/.test(rest) ? "" : hostName(domainToASCII(rest));
  if (name) return wildcard + name;
  const hint = /^[\d./]+$/.test(rest)
    ? "Rules for addresses are --allow-net and --deny-net."
    : "Give one name such as api.example.com or *.example.com, without a scheme, a port or a path.";
  throw invalid(`${JSON.stringify(text.slice(0, 100))} is not a domain. ${hint}`);
}
