import { constants } from "node:os";
import { type Bootstrap, Limit } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { orNothing } from "../errors.js";
import { isLinux } from "../kernel/kind.js";
import { tasksInUse } from "../kernel/meters.js";
import { listProcesses, type ProcessInfo, processIds, sampleOf } from "../kernel/process-list.js";
import { sendSignal } from "../kernel/signals.js";
import { forbidForks, suspendForks } from "./fork-limits.js";
import { killFor, noteKill } from "./kills.js";
import { type Bomb, findBomb } from "./offenders.js";
import type { Standstill } from "./standstill.js";

const { SIGKILL, SIGSTOP } = constants.signals;
/** A build that is refused a process for a moment may well recover. */
const GRACE_MS = 1500;
const GAP_MS = 100;
/** How often a kill looks again for processes that were forked while it worked. */
const MAX_ROUNDS = 16;
const LONGEST_STOP_MS = 15_000;
const REKILL_MS = 20;
const SAMPLE_SIZE = 12;

/**
 * Kills a fork bomb. The kernel's limit only refuses its forks, which leaves a sandbox in which
 * nothing else can start either.
 */
export class BombGuard {
  #fullSinceMs?: number;

  constructor(
    private readonly instance: Bootstrap,
    private readonly workload: () => number | undefined,
  ) {}

  /** Returns how soon to look again. */
  look(standstill: Standstill): number {
    const { kernel, processLimit } = this.instance;
    const share = processLimit && tasksInUse(kernel) / processLimit;
    if (share < 0.9) {
      this.#fullSinceMs = undefined;
      return Number.POSITIVE_INFINITY;
    }
    if (share < 0.99) return GAP_MS;
    this.#fullSinceMs ??= performance.now();
    // gVisor counts each user apart, so a bomb of several users is not held to the limit.
    if (standstill.isStarved || share > 1.25 || performance.now() - this.#fullSinceMs > GRACE_MS) {
      this.#fullSinceMs = undefined;
      this.#kill(standstill);
    }
    return GAP_MS;
  }

  #kill(standstill: Standstill): void {
    standstill.beginIfStarved();
    const sample = listProcesses(this.#sample(), standstill.beginIfStarved);
    const bomb = findBomb(sample, this.workload());
    // If the bomb has ended meanwhile, what was found is a bystander.
    if (!bomb || tasksInUse(this.instance.kernel) < this.instance.processLimit / 2) return;
    const [leader] = bomb.group ? listProcesses([bomb.group]) : [];
    if (!bomb.group) {
      this.#killScattered(bomb, standstill);
    } else if (bomb.group === this.workload() || (leader && !bomb.includes(leader))) {
      this.#killAmongOthers(bomb, sample, standstill);
    } else {
      killGroup(bomb.group);
      noteKill(Limit.PROCESSES, bomb.session);
    }
  }

  #sample(): number[] {
    const pids = processIds();
    // Among few processes, a sample could miss the one that has all the threads.
    return pids.length <= this.instance.processLimit / 2 ? pids : sampleOf(pids, SAMPLE_SIZE);
  }

  #killScattered(bomb: Bomb, standstill: Standstill): void {
    // A fork that was under way at the signal gives a child that has not had it.
    for (const startedMs = performance.now(); performance.now() - startedMs < LONGEST_STOP_MS; ) {
      standstill.begin();
      const all = listProcesses().filter(({ isZombie }) => !isZombie);
      const shared = new Set(all.filter((it) => !bomb.includes(it)).map(({ group }) => group));
      const victims = all.filter((it) => bomb.includes(it) && !shared.has(it.group));
      if (victims.length === 0) return;
      for (const { pid } of victims) this.#keepFromForking(pid);
      killFor(Limit.PROCESSES, victims);
    }
  }

  /** For a bomb that shares its group with others. */
  #killAmongOthers(bomb: Bomb, sample: ProcessInfo[], standstill: Standstill): void {
    // No standstill holds the workload's group.
    const runsOn = bomb.group === this.workload() && !isLinux(this.instance.kernel);
    const copies = runsOn ? sample.filter(bomb.includes).map(({ pid }) => pid) : [];
    const allowForks = suspendForks(copies.reverse());
    try {
      const victims = this.#disarm(bomb, standstill);
      standstill.end();
      killFor(Limit.PROCESSES, leadersLast(victims));
      // A bomb that cannot fork may have ended by itself.
      if (runsOn && victims.length === 0) noteKill(Limit.PROCESSES, bomb.session);
    } finally {
      allowForks();
    }
  }

  /** A bomb's processes must all stop forking before any is killed, or the rest would take the freed slots. */
  #disarm(bomb: Bomb, standstill: Standstill): ProcessInfo[] {
    const seen = new Set<number>();
    const victims: ProcessInfo[] = [];
    for (let round = 0, known = -1; round < MAX_ROUNDS && victims.length > known; round++) {
      known = victims.length;
      for (const pid of processIds().filter((it) => !seen.has(it))) {
        seen.add(pid);
        const [found] = listProcesses([pid], standstill.beginIfStarved);
        if (!found || !bomb.includes(found)) continue;
        this.#keepFromForking(pid);
        victims.push(found);
      }
    }
    return victims;
  }

  #keepFromForking(pid: number): void {
    // Linux exempts root from the limit.
    if (isLinux(this.instance.kernel)) sendSignal(pid, SIGSTOP);
    else forbidForks(pid);
  }
}

/** A fork that was under way at the signal gives a child that has not had it, and would start the bomb again. */
function killGroup(group: number, untilMs = performance.now() + LONGEST_STOP_MS): void {
  const hasMembers = orNothing(() => process.kill(-group, SIGKILL));
  if (hasMembers && performance.now() < untilMs) setTimeout(killGroup, REKILL_MS, group, untilMs);
}

/** A command's client goes on when its first process ends, and its next command needs free slots. */
function leadersLast(processes: ProcessInfo[]): ProcessInfo[] {
  const isCommand = ({ parent }: ProcessInfo) => Number(parent === process.pid);
  return processes.toSorted((a, b) => isCommand(a) - isCommand(b));
}
