import { invalid } from "../core/errors.js";
import { Range } from "./range.js";

const MAX_NETS = 64;
const LINK_LOCAL = Range.parse("169.254.0.0/16");

/** "This network", loopback, multicast and what is reserved. No policy opens them. */
export const NEVER_OPEN = ["0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3"].map(Range.parse);

/** Refuses an `allow_nets` that the firewall could not honour. Ranges may overlap. */
export function checkAllowedNets(nets: string[]): void {
  if (nets.length > MAX_NETS) throw invalid(`Allow at most ${MAX_NETS} ranges. Join some of them.`);
  for (const range of nets.map(Range.parse)) {
    if (!NEVER_OPEN.some((never) => never.holds(range))) continue;
    throw invalid(
      `${range} is loopback, multicast or reserved, and cannot be allowed. For a port on the host's loopback, use --allow-host.`,
    );
  }
}

/**
 * The rule that opens a range. A wide range must not also open the host itself, the siblings
 * or a cloud's metadata service, so each of those opens only to a range that singles it out.
 */
export function ruleFor(net: string, subnet: Range): string {
  const range = Range.parse(net);
  const spared = [subnet, LINK_LOCAL].filter((special) => !special.holds(range));
  return [
    `ip daddr ${range}`,
    ...spared.map((special) => `ip daddr != ${special}`),
    range.size > 1 ? "fib daddr type != local accept" : "accept",
  ].join(" ");
}
