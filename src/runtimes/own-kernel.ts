// For runtimes whose guests have a kernel of their own, which the host cannot look into.
import { guestUnreachable } from "../channel/guest-errors.js";
import { BaristaError } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { type Limit, reached } from "./limits.js";
import type { ReachAgent } from "./runtime.js";

const SYNC_TIMEOUT_MS = 120_000;
const LIMITS_TIMEOUT_MS = 10_000;
const POLL_MS = 100;

/** Does `Runtime.flush`. On a full host the guest would wait for room, so this gives up then. */
export async function flushGuest(
  agent: ReachAgent,
  before: "save" | "release",
  signal: AbortSignal,
  isWaitingForRoom = () => false,
): Promise<string | undefined> {
  const noRoom = new AbortController();
  const timer = setInterval(() => isWaitingForRoom() && noRoom.abort(), POLL_MS);
  const options = { signal: AbortSignal.any([signal, noRoom.signal]), timeoutMs: SYNC_TIMEOUT_MS };
  try {
    await agent().syncDisk({ holdWorkload: before === "save" }, options);
    return undefined;
  } catch (error) {
    // A save keeps the cache with the rest of the memory.
    if (noRoom.signal.aborted && before === "release") {
      const message = `The node's disk has no room for the guest's last writes, so its sandbox is kept with them. Free some space, and "barista stop" will save them.`;
      throw new BaristaError(ErrorReason.RESOURCES_EXHAUSTED, message);
    }
    const why = noRoom.signal.aborted ? "the node's disk is full" : guestUnreachable(error).message;
    return `the disk may lack the guest's last writes: ${why}`;
  } finally {
    clearInterval(timer);
  }
}

export async function limitsSeenByGuest(agent: ReachAgent): Promise<Limit[]> {
  const seen = await agent()
    .readLimits({}, { timeoutMs: LIMITS_TIMEOUT_MS })
    // A guest that does not answer is reported elsewhere.
    .catch(() => undefined);
  return reached({
    memory: seen?.outOfMemory,
    processes: seen?.refusedProcesses,
    disk: seen?.diskIsFull,
  });
}
