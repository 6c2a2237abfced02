// The options that a fork may change. `run` and `create` have them too.
import type { Command } from "commander";
import type { ForkOptions } from "../sdk/index.js";
import { type EnvFlags, environmentOf, withEnvOptions } from "./env-file.js";
import { type PolicyFlags, policyOptions, withPolicyOptions } from "./policy-options.js";
import { withUnpublishOption } from "./port-options.js";
import { each, oneOf, pair, wholeNumber } from "./values.js";

export interface ForkFlags
  extends PolicyFlags,
    EnvFlags,
    Pick<ForkOptions, "network" | "resetAllowed"> {
  label?: Record<string, string>;
  allowHost?: number[];
  allowNet?: string[];
}

export function withForkOptions(verb: Command): Command {
  return withEnvOptions(withPolicyOptions(verb))
    .option("-l, --label <key=value>", "set a label; may be repeated", pair)
    .option(
      "--network <mode>",
      "none blocks the internet and DNS, and default allows them",
      oneOf({ default: "default", none: "none" }),
    )
    .option(
      "--allow-net <cidr>",
      "let it reach this private IPv4 range or address; may be repeated",
      each(String),
    )
    .option(
      "--allow-host <port>",
      "let it reach this port of the host as host.barista.internal:PORT; may be repeated",
      each(wholeNumber(1, 65535)),
    );
}

/** The options that stop a fork from inheriting a setting. */
export function withDropOptions(verb: Command): Command {
  return withUnpublishOption(verb).option(
    "--reset-allowed",
    "do not inherit the parent's --allow-host and --allow-net",
  );
}

export async function forkOptions(flags: ForkFlags): Promise<ForkOptions> {
  return {
    ...policyOptions(flags),
    env: await environmentOf(flags),
    labels: flags.label,
    network: flags.network,
    allowHostPorts: flags.allowHost,
    allowNets: flags.allowNet,
    resetAllowed: flags.resetAllowed,
  };
}
