// The options that a fork may change. `run` and `create` have them too.
import type { Command } from "commander";
import type { ForkOptions, MountOptions, SizeOptions } from "../sdk/index.js";
import { type EnvFlags, environmentOf, withEnvOptions } from "./env-file.js";
import {
  type NetworkFlags,
  networkOptions,
  withNetworkOptions,
  withRuleRemovalOptions,
} from "./network-options.js";
import { type PolicyFlags, policyOptions, withPolicyOptions } from "./policy-options.js";
import { withUnpublishOption } from "./port-options.js";
import { sizeOptions, withSizeOptions } from "./size-options.js";
import { each, mount, pair } from "./values.js";

export interface ForkFlags extends PolicyFlags, EnvFlags, NetworkFlags, SizeOptions {
  label?: Record<string, string>;
  volume?: MountOptions[];
}

/** What `update` can change too. */
export function withSettingOptions(verb: Command): Command {
  withEnvOptions(withPolicyOptions(verb)).option(
    "-l, --label <key=value>",
    "set a label; may be repeated",
    pair,
  );
  return withSizeOptions(withNetworkOptions(verb));
}

export function withForkOptions(verb: Command): Command {
  return withSettingOptions(verb).option(
    "-v, --volume <source:path[:ro]>",
    "mount a volume, or a folder of the node's host; may be repeated",
    each(mount),
  );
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
    mounts: flags.volume,
    ...sizeOptions(flags),
  };
}
