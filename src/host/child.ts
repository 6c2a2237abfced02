import { closeSync } from "node:fs";
import { Socket } from "node:net";
import { constants } from "node:os";
import type { Program } from "../core/posix-spawn.js";
import { socketPair } from "./descriptors.js";
import { libc } from "./libc.js";

const WNOHANG = 1;

/** Stands for a descriptor that leads back to the node. */
export const PIPE = Symbol("pipe");
export const NOTHING = "/dev/null";

export interface ChildPlan extends Omit<Program, "descriptors"> {
  descriptors: Record<number, number | string | typeof PIPE>;
}

export interface Child {
  /** The node's ends of the pipes, in the order of their numbers. */
  pipes: Socket[];
  /** Its exit code, or the name of the signal that ended it. */
  ended: Promise<number | string>;
  kill(): void;
}

const running = new Map<number, (status: number) => void>();
let isReaping = false;

/** Starts a program. Only its pipes keep the node's process alive. */
export function startChild(plan: ChildPlan): Child {
  // C would cut the text short there, and so act on another path.
  if ([...plan.argv, ...Object.values(plan.env), plan.cwd].some((text) => text?.includes("\0"))) {
    throw new Error(`An argument for ${plan.path} holds a NUL character.`);
  }
  if (!isReaping) process.on("SIGCHLD", reap);
  isReaping = true;

  const pairs: [ours: number, theirs: number][] = [];
  let pid: number;
  try {
    const descriptors = Object.entries(plan.descriptors).map(([number, source]) => {
      if (source !== PIPE) return [Number(number), source] as [number, number | string];
      const pair = socketPair();
      pairs.push(pair);
      return [Number(number), pair[1]] as [number, number];
    });
    pid = libc().spawn({ ...plan, descriptors });
  } catch (error) {
    for (const [ours] of pairs) closeSync(ours);
    throw error;
  } finally {
    for (const [, theirs] of pairs) closeSync(theirs);
  }
  return {
    // A child that leaves its input unread is judged by how it ends.
    pipes: pairs.map(([fd]) => new Socket({ fd }).on("error", () => {})),
    ended: new Promise<number>((resolve) => running.set(pid, resolve)).then(describe),
    kill: () => running.has(pid) && process.kill(pid, "SIGKILL"),
  };
}

/** One signal may stand for several children, and those that Node.js started are not ours to reap. */
function reap(): void {
  const status = new Int32Array(1);
  for (const [pid, report] of running) {
    if (libc().waitpid(pid, status, WNOHANG) === 0) continue;
    running.delete(pid);
    report(status[0] ?? 0);
  }
}

function describe(status: number): number | string {
  const signal = status & 0x7f;
  if (!signal) return (status >> 8) & 0xff;
  const named = Object.entries(constants.signals).find(([, number]) => number === signal);
  return named?.[0] ?? `signal ${signal}`;
}
