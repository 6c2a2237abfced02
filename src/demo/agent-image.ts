import { copyFile } from "node:fs/promises";
import { join } from "node:path";
import { HOST_NAME } from "../core/guest-layout.js";
import { addHostNode, makeImage } from "../images/make-image.js";
import type { CreateOptions } from "../sdk/index.js";

/** The same file whether this module runs from src/ or from dist/. */
const BUNDLED_AGENT = new URL("../../dist/bundled/demo-agent.cjs", import.meta.url);
const AGENT_IN_IMAGE = "/demo-agent.cjs";

/** The command that runs one of the verbs of agent/main.ts. */
export function agentCommand(...args: string[]): string[] {
  return ["/usr/bin/node", AGENT_IN_IMAGE, ...args];
}

/** Makes an image that holds only this host's Node.js and the agent, and gives its reference. */
export function makeAgentImage(layoutDir: string): Promise<string> {
  return makeImage(layoutDir, "agent", addAgent);
}

export async function addAgent(rootfs: string): Promise<void> {
  await addHostNode(rootfs);
  await copyFile(BUNDLED_AGENT, join(rootfs, AGENT_IN_IMAGE));
}

/** An instance whose workload is the agent, with its provider on the host's loopback. */
export function agentOptions(providerPort: number): CreateOptions {
  return {
    command: agentCommand("serve", HOST_NAME, String(providerPort)),
    readyCmd: agentCommand("ready"),
    postRestoreCmd: agentCommand("reconnect"),
    allowHostPorts: [providerPort],
  };
}
