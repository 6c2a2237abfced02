// The options that say what an instance may reach. `run`, `create`, `fork` and `update` share them.
import { type Command, InvalidArgumentError } from "commander";
import type { HeaderOptions, NetworkChangeOptions } from "../sdk/index.js";
import { each, oneOf, wholeNumber } from "./values.js";

export interface NetworkFlags extends Pick<NetworkChangeOptions, "network" | "resetAllowed"> {
  allowHost?: number[];
  allowNet?: string[];
  allowDomain?: string[];
  denyNet?: string[];
  denyDomain?: string[];
  secret?: Record<string, string>;
  setHeader?: HeaderOptions[];
  removeRule?: string[];
}

export function withNetworkOptions(verb: Command): Command {
  return verb
    .option(
      "--network <mode>",
      "none blocks the internet and DNS, and default allows them",
      oneOf({ default: "default", none: "none" }),
    )
    .option(
      "--allow-domain <name>",
      "let it reach this name or *.name, and close the rest of the internet; may be repeated",
      each(String),
    )
    .option(
      "--allow-net <cidr>",
      "let it reach this IPv4 range or address; may be repeated",
      each(String),
    )
    .option(
      "--allow-host <port>",
      "let it reach this port of the host as host.barista.internal:PORT; may be repeated",
      each(wholeNumber(1, 65535)),
    )
    .option("--deny-domain <name>", "refuse this name or *.name; may be repeated", each(String))
    .option("--deny-net <cidr>", "refuse this IPv4 range or address; may be repeated", each(String))
    .option(
      "--secret <[variable=]name>",
      "let it use a secret, through a placeholder in the variable of that name; may be repeated",
      secretUse,
    )
    .option(
      "--set-header <domain=name:value>",
      "set a header on its HTTPS requests to the domain; the value may refer to secrets; may be repeated",
      each(headerRule),
    );
}

/** The options that take rules away, from an instance or from what a fork inherits. */
export function withRuleRemovalOptions(verb: Command): Command {
  return verb
    .option("--reset-allowed", "drop every earlier --allow-host, --allow-net and --allow-domain")
    .option(
      "--remove-rule <rule>",
      "drop an earlier rule by its domain, range, host port, secret's variable or DOMAIN=HEADER; may be repeated",
      each(String),
    );
}

export function networkOptions(flags: NetworkFlags): NetworkChangeOptions {
  return {
    network: flags.network,
    allowHostPorts: flags.allowHost,
    allowNets: flags.allowNet,
    allowDomains: flags.allowDomain,
    denyNets: flags.denyNet,
    denyDomains: flags.denyDomain,
    secrets: flags.secret,
    headers: flags.setHeader,
    resetAllowed: flags.resetAllowed,
    removeRules: flags.removeRule,
  };
}

function secretUse(text: string, earlier: Record<string, string> = {}): Record<string, string> {
  const [variable = "", ...rest] = text.trim().split("=");
  return { ...earlier, [variable]: rest.length > 0 ? rest.join("=") : variable };
}

function headerRule(text: string): HeaderOptions {
  const [, domain, name, value] = /^([^=]+)=([^:]+):(.*)$/s.exec(text) ?? [];
  if (domain && name && value) return { domain, name, value };
  throw new InvalidArgumentError("Give DOMAIN=NAME:VALUE, such as 'api.example.com=X-Team: blue'.");
}
