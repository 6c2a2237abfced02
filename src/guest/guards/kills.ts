// Which processes were killed for reaching a limit, for their clients and for the node.

import { EventEmitter } from "node:events";
import { constants } from "node:os";
import { type ExitStatus, type Kernel, Limit } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { kernelKills } from "../kernel/meters.js";
import type { ProcessInfo } from "../kernel/process-list.js";
import { sendSignal } from "../kernel/signals.js";

const { SIGKILL } = constants.signals;
/** A kill that is older than this is not given as the reason for an exit. */
export const RECENT_MS = 60_000;
const DELIVERY_MS = 3000;

export const kills = new EventEmitter<{ kill: [] }>();
const unreported = new Set<Limit>();
/** The last kill in each session that the agent has started. */
const sessions = new Map<number, { limit: Limit; atMs: number } | undefined>();

export function killFor(limit: Limit, victims: ProcessInfo[]): void {
  for (const { pid, session } of victims) {
    sendSignal(pid, SIGKILL);
    noteKill(limit, session);
  }
}

export function noteKill(limit: Limit, session: number): void {
  if (sessions.has(session)) sessions.set(session, { limit, atMs: performance.now() });
  report(limit);
}

/**
 * For sending on a stream. The node hangs up on an agent that a bomb keeps silent for long, and the agent
 * learns of that only after its kill. So a report whose stream breaks soon is made again, which at
 * worst moves the time of the instance's last limit.
 */
export function takeUnreportedKill(streamBroken: AbortSignal): Limit | undefined {
  const [limit] = unreported;
  if (!limit) return undefined;
  unreported.delete(limit);
  const again = () => report(limit);
  streamBroken.addEventListener("abort", again);
  setTimeout(() => streamBroken.removeEventListener("abort", again), DELIVERY_MS).unref();
  return limit;
}

function report(limit: Limit): void {
  unreported.add(limit);
  kills.emit("kill");
}

/** Gives a function to call at the exit of a session's leader. It names the limit that was hit. */
export function watchForKills(leader: number, kernel: Kernel): (exit: ExitStatus) => Limit {
  const killsBefore = kernelKills(kernel);
  sessions.set(leader, undefined);
  return ({ code }) => {
    const kill = sessions.get(leader);
    sessions.delete(leader);
    if (kill && performance.now() - kill.atMs < RECENT_MS) return kill.limit;
    // Linux does not say whom it has killed.
    const isKernelsKill = code === 128 + SIGKILL && kernelKills(kernel) > killsBefore;
    return isKernelsKill ? Limit.MEMORY : Limit.UNSPECIFIED;
  };
}
