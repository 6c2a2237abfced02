// The options that a fork may change. `run` and `create` have them too.
import type { Command } from "commander";
import type { ForkOptions } from "../sdk/index.js";
import { type EnvFlags, environmentOf, withEnvOptions } from "./env-file.js";
import {
  type NetworkFlags,
  networkOptions,
  withNetworkOptions,
  withRuleRemovalOptions,
} from "./network-options.js";
import { type PolicyFlags, policyOptions, withPolicyOptions } from "./policy-options.js";
import { withUnpublishOption } from "./port-options.js";
import { pair } from "./values.js";

export interface ForkFlags extends PolicyFlags, EnvFlags, NetworkFlags {
  label?: Record<string, string>;
}

export function withForkOptions(verb: Command): Command {
  withEnvOptions(withPolicyOptions(verb)).option(
    "-l, --label <key=value>",
    "set a label; may be repeated",
    pair,
  );
  return withNetworkOptions(verb);
}

/** The options that take a setting away, from an instance or from what a fork inherits. */
export function withDropOptions(verb: Command): Command {
  return withRuleRemovalOptions(withUnpublishOption(verb));
}

export async function forkOptions(flags: ForkFlags): Promise<ForkOptions> {
  return {
    ...policyOptions(flags),
    ...networkOptions(flags),
    env: await environmentOf(flags),
    labels: flags.label,
  };
}
