// A bridge that is killed, or whose instance is asleep when the editor leaves, cannot end its agent.
// So each bridge keeps an empty file on its own machine, and the next bridge ends the agents of
// those that have died. From inside the instance, a dead bridge looks like a disconnected one.
import { mkdir, readdir, rm, writeFile } from "node:fs/promises";
import { homedir, hostname } from "node:os";
import { join } from "node:path";
import { Code } from "@connectrpc/connect";
import { BaristaError, hasErrno, messageOf } from "../core/errors.js";
import type { InstanceHandle } from "../sdk/index.js";
import { endAgent } from "./end-agent.js";
import { warn } from "./warn.js";

/** Records that this process owns an agent. Returns a function that removes the record. */
export async function recordAgent(instanceId: string, agentId: string) {
  const file = join(recordsDir(), `${instanceId}.${agentId}.${process.pid}`);
  try {
    await mkdir(recordsDir(), { recursive: true, mode: 0o700 });
    await writeFile(file, "");
  } catch (error) {
    warn(`no later bridge can end this agent (${messageOf(error)}). Set XDG_STATE_HOME.`);
  }
  return () => rm(file).catch(() => {});
}

/** Ends the agents that dead bridges have left in a running instance. A failure is only reported. */
export async function endAbandonedAgents(instance: InstanceHandle): Promise<void> {
  for (const name of await readdir(recordsDir()).catch(() => [])) {
    const [instanceId, agentId = "", pid] = name.split(".");
    if (instanceId !== instance.id || isAlive(Number(pid))) continue;
    try {
      await endUnlessGone(instance, agentId);
      await rm(join(recordsDir(), name), { force: true });
    } catch (error) {
      warn(`an earlier agent, command ${agentId}, may still be running. ${messageOf(error)}`);
    }
  }
}

async function endUnlessGone(instance: InstanceHandle, agentId: string): Promise<void> {
  try {
    await using agent = await instance.attach(agentId);
    agent.stdout.resume();
    agent.stderr.resume();
    await endAgent(agent);
  } catch (error) {
    if (BaristaError.from(error).code !== Code.NotFound) throw error;
  }
}

/** Machines may share a home folder, but not their process ids. */
function recordsDir(): string {
  const state = process.env.XDG_STATE_HOME || join(homedir(), ".local/state");
  return join(state, "barista/acp", hostname());
}

function isAlive(pid: number): boolean {
  try {
    return process.kill(pid, 0);
  } catch (error) {
    return !hasErrno(error, "ESRCH");
  }
}
