import { writeFileSync } from "node:fs";
import { succeeds } from "../errors.js";

/** If memory runs out faster than the watchdog looks, Linux kills the process that scores highest. */
const OOM_SCORES = { agent: -999, workload: 0, command: 1000 };
export type Role = "workload" | "command";

/** Unset on gVisor. */
let ownScore: number | undefined;

export function lowerOwnOomScore(): void {
  // A container may not lower its score.
  ownScore = setOomScore(OOM_SCORES.agent) ? OOM_SCORES.agent : 0;
}

/** A process inherits its score from the one that starts it. */
export function withOomScore<T>(role: Role, start: () => T): T {
  if (ownScore === undefined) return start();
  setOomScore(OOM_SCORES[role]);
  try {
    return start();
  } finally {
    setOomScore(ownScore);
  }
}

/** A workload that has unmounted /proc must still be able to run commands. */
function setOomScore(score: number): boolean {
  return succeeds(() => writeFileSync("/proc/self/oom_score_adj", String(score)));
}
