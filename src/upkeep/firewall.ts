import { HOLDING_STATES } from "../core/states.js";
import type { Journal } from "../journal/journal.js";
import type { Network } from "../network/network.js";

/** Puts the node's firewall rules back if another program has removed them while instances run. */
export async function repairFirewall(
  journal: Journal,
  network?: Pick<Network, "repair">,
): Promise<void> {
  if (journal.read.instances(HOLDING_STATES, { after: "", limit: 1 }).length === 0) return;
  if (!(await network?.repair())?.length) return;
  await journal.degrade("", "another program removed the node's firewall rules, and they are back");
}
