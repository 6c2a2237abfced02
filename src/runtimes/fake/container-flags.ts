import type { GuestCommand } from "../../core/guest-command.js";
import { GUEST_BUNDLE_DIR } from "../../core/guest-layout.js";
import { processLimit } from "../limits.js";
import type { Sandbox } from "../runtime.js";

/** Room for the guest agent and its bridge, and for what a greedy process takes before it is killed. */
const OVERHEAD_MIB = 192n;

/** The options of `docker create` that make a container a sandbox. None holds a secret. */
export function containerFlags(
  { instanceId, resources }: Sandbox,
  bundleVolume: string,
  env: GuestCommand["env"],
): string[] {
  const memory = `${resources.memMib + OVERHEAD_MIB}m`;
  return [
    "--pull=never",
    `--hostname=${instanceId.toLowerCase()}`,
    ...Object.entries(env).map(([name, value]) => `--env=${name}=${value}`),
    `--mount=src=${bundleVolume},dst=${GUEST_BUNDLE_DIR},volume-nocopy,readonly`,
    `--shm-size=${resources.memMib}m`,
    `--memory=${memory}`,
    `--memory-swap=${memory}`,
    `--cpus=${resources.vcpu}`,
    `--pids-limit=${processLimit(resources)}`,
    "--cap-drop=NET_RAW",
    // The agent is the init, and the workload has had its grace before Docker is asked.
    "--init=false",
    "--stop-signal=KILL",
    // The guest can write to its init's output, and so could fill the engine's disk with a log.
    "--log-driver=none",
  ];
}
