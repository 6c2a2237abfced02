import { setTimeout } from "node:timers/promises";
import type { CommandHandle } from "../sdk/index.js";

const GRACE_MS = 3000;

/** Gives an agent a few seconds, and says whether it has ended. Its output must be being read. */
export function endsSoon(agent: CommandHandle): Promise<boolean> {
  return Promise.race([agent.wait().then(() => true), setTimeout(GRACE_MS, false)]);
}

/** Ends an agent and its descendants, with SIGTERM and then SIGKILL. */
export async function endAgent(agent: CommandHandle): Promise<void> {
  for (const signal of ["SIGTERM", "SIGKILL"]) {
    await agent.kill(signal);
    if (await endsSoon(agent)) return;
  }
}
