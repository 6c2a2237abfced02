import { HOLDING_STATES } from "../core/states.js";
import type { Standbys } from "../instances/standbys.js";
import type { Journal } from "../journal/journal.js";
import type { Network } from "../network/network.js";

interface Needs {
  journal: Journal;
  standbys: Standbys;
  network?: Pick<Network, "repair">;
}

/** Puts the node's firewall rules back if another program has removed them while there are sandboxes. */
export async function repairFirewall({ journal, standbys, network }: Needs): Promise<void> {
  const running = journal.read.instances(HOLDING_STATES, { after: "", limit: 1 });
  if (running.length + standbys.ids().length === 0) return;
  if (!(await network?.repair())?.length) return;
  await journal.degrade("", "another program removed the node's firewall rules, and they are back");
}
