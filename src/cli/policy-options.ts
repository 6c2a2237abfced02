import type { Command } from "commander";
import { TtlAction } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { PolicyOptions, PortChangeOptions } from "../sdk/index.js";
import { UsageError } from "./failure.js";
import { type PortFlags, portOptions, withPortOptions } from "./port-options.js";
import { deadline, duration } from "./times.js";
import { oneOf, wholeNumber } from "./values.js";

export interface PolicyFlags extends Omit<PolicyOptions, "deadline" | "ports">, PortFlags {
  ttl?: number;
  standby?: number;
  deadline?: Date | "none";
}

export const action = oneOf({
  pause: TtlAction.PAUSE,
  stop: TtlAction.STOP,
  destroy: TtlAction.DESTROY,
});

/** The options that `run`, `create` and `update` share. */
export function withPolicyOptions(verb: Command): Command {
  return withPortOptions(verb)
    .option("--name <name>", "a name to use in place of the id")
    .option("--ttl <duration>", "how long it may be idle, such as 90s or 1h30m, or none", duration)
    .option("--ttl-seconds <seconds>", "the same as --ttl, in seconds", wholeNumber(0))
    .option(
      "--ttl-action <action>",
      "what to do when the TTL ends: pause (default), stop or destroy",
      action,
    )
    .option(
      "--standby <duration>",
      "how long a pause keeps its frozen sandbox, for a faster wake, or none (default: the node's)",
      duration,
    )
    .option(
      "--deadline <when>",
      "a fixed end that activity does not move: a duration from now, an RFC 3339 time, or none",
      deadline,
    )
    .option(
      "--deadline-action <action>",
      "what to do at the deadline: pause (default), stop or destroy",
      action,
    )
    .option("--wake-on-use", "resume it for a command or a file call")
    .option("--no-wake-on-use", "fail commands and file calls while it is paused (default)")
    .option(
      "--awake-while-busy",
      "restart the TTL while a command runs and the processor is in use",
    )
    .option("--no-awake-while-busy", "let a detached command's work count for nothing (default)");
}

export function policyOptions(flags: PolicyFlags): PolicyOptions & PortChangeOptions {
  const { name, ttl, ttlSeconds = ttl, ttlAction, deadlineAction, wakeOnUse } = flags;
  if (ttl !== undefined && ttl !== ttlSeconds)
    throw new UsageError("Give --ttl or --ttl-seconds, not both.");
  const deadline = flags.deadline === "none" ? null : flags.deadline;
  return {
    name,
    ttlSeconds,
    ttlAction,
    standbySeconds: flags.standby,
    deadline,
    deadlineAction,
    wakeOnUse,
    awakeWhileBusy: flags.awakeWhileBusy,
    ...portOptions(flags),
  };
}
