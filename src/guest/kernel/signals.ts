import { constants } from "node:os";
import { orNothing } from "../errors.js";
import { listProcesses, type ProcessInfo } from "./process-list.js";

/** How often a kill looks again for processes that were forked while it worked. */
const MAX_KILL_ROUNDS = 8;
/** No kernel gives out a process id as high as this. */
const PID_LIMIT = 2 ** 22;

/** Signals, once each, the members of a session and all that descends from them. */
export function signalTree(leader: number, leaderExited: boolean, signal: number): void {
  const sessions = new Set([leader]);
  const signalled = new Set<number>();
  // Ids are given out in rising order, and start again from the bottom.
  const birthOrder = ({ pid }: ProcessInfo) => (pid - leader + PID_LIMIT) % PID_LIMIT;
  const isKill = signal === constants.signals.SIGKILL;
  const rounds = isKill ? MAX_KILL_ROUNDS : 1;
  for (let round = 0; round < rounds; round++) {
    const all = listProcesses();
    // The kernel gives out the leader's id again only when its session is empty.
    if (leaderExited && all.some(({ pid }) => pid === leader)) return;
    const fresh = treeOf(sessions, all).filter(({ pid }) => !signalled.has(pid));
    if (fresh.length === 0) return;
    // Parents go first: a script that saw its child die would carry on with its next line.
    fresh.sort((a, b) => birthOrder(a) - birthOrder(b));
    // gVisor goes through a group in any order. Only a kill does no harm if it comes twice.
    if (isKill) for (const { pid } of fresh) sendSignal(pid, signal);
    // A signal to a whole group also reaches those forked since, and no group spans two sessions.
    for (const group of new Set(fresh.map((it) => it.group))) sendSignal(-group, signal);
    for (const { pid } of fresh) signalled.add(pid);
  }
}

/** Signals the members of a session, but not the descendants that have left it. */
export function signalSession(leader: number, signal: number): void {
  for (const { pid, session } of listProcesses()) if (session === leader) sendSignal(pid, signal);
}

/** Signals a process, or a group if the id is negative. One that is gone needs no signal. */
export function sendSignal(pid: number, signal: number): void {
  orNothing(() => process.kill(pid, signal));
}

/** Adds to `sessions` those that descendants have started, and returns the members of them all. */
function treeOf(sessions: Set<number>, all: ProcessInfo[]): ProcessInfo[] {
  for (;;) {
    const members = all.filter(({ session }) => sessions.has(session));
    const pids = new Set(members.map(({ pid }) => pid));
    const strays = all.filter(({ pid, parent }) => pids.has(parent) && !pids.has(pid));
    if (strays.length === 0) return members;
    for (const { session } of strays) sessions.add(session);
  }
}
