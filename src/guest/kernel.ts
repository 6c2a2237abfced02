// What only a guest with a kernel of its own is asked.

import { access, existsSync, readFileSync, statfsSync, writeFileSync } from "node:fs";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { messageOf } from "../core/errors.js";
import { isFull } from "../core/full-disk.js";
import type { ReadLimitsResponseSchema } from "../gen/barista/guest/v1alpha1/guest_pb.js";

const OOM_SCORE = "/proc/self/oom_score_adj";
const LAST_TO_GO = "-999";
let isSpared = false;

export function prepareForOwnKernel(): void {
  // A sync needs a thread, and Node.js aborts if it is refused one, as at the limit of processes.
  process.env.UV_THREADPOOL_SIZE = "1";
  access("/", () => {});
  // Short of memory, the kernel kills its largest process, and the session would end with the agent.
  try {
    writeFileSync(OOM_SCORE, LAST_TO_GO);
    isSpared = true;
  } catch (error) {
    console.error(`Cannot spare the agent when memory runs out: ${messageOf(error)}`);
  }
}

/** Starts a process that does not inherit the agent's protection from a lack of memory. */
export function unspared<T>(start: () => T): T {
  if (!isSpared) return start();
  // A workload that has unmounted /proc must still be able to run commands.
  const score = (value: string) => existsSync(OOM_SCORE) && writeFileSync(OOM_SCORE, value);
  score("0");
  try {
    return start();
  } finally {
    score(LAST_TO_GO);
  }
}

export function readLimits(): MessageInitShape<typeof ReadLimitsResponseSchema> {
  const cgroup = /^0::(.*)$/m.exec(read("/proc/self/cgroup"))?.[1];
  return {
    outOfMemory: hasLatelyRisen("/proc/vmstat", "oom_kill"),
    refusedProcesses: hasLatelyRisen(`/sys/fs/cgroup${cgroup}/pids.events`, "max"),
    diskIsFull: isFull(statfsSync("/")),
  };
}

const LATELY_MS = 60_000;
const rises = new Map<string, { count: string; seenAt: number }>();

/** The kernel's counters never go back, and an old event must not explain a new end. */
function hasLatelyRisen(path: string, name: string): boolean {
  const count = new RegExp(`^${name} ([1-9]\\d*)$`, "m").exec(read(path))?.[1];
  if (!count) return false;
  const last = rises.get(name);
  if (last?.count === count) return performance.now() - last.seenAt < LATELY_MS;
  rises.set(name, { count, seenAt: performance.now() });
  return true;
}

/** A kernel that lacks the file has counted nothing. */
function read(path: string): string {
  try {
    return readFileSync(path, "utf8");
  } catch {
    return "";
  }
}
