import { existsSync, statfsSync, statSync } from "node:fs";
import { type Bootstrap, type Kernel, Limit } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { orNothing } from "../errors.js";
import { memoryFolders } from "../files/scratch-folders.js";
import { memoryInUse } from "../kernel/meters.js";
import { listProcesses, openFiles, type ProcessInfo, processIds } from "../kernel/process-list.js";
import { killFor } from "./kills.js";
import { type MemoryUse, memoryOffenders, victimsForHost } from "./offenders.js";
import type { Standstill } from "./standstill.js";

const MIB = 1 << 20;
/** The agent's own memory is counted too, and is no part of what the workload was promised. */
const AGENT_BYTES = 32 * MIB;
/** Less change than this between two looks is a steady state. */
const STEADY_BYTES = 2 * MIB;
/** Enough for a small command, such as the `rm` that makes room. */
const STEP_BYTES = 16 * MIB;
/** This far past the limit, the hard limit is near. */
const CRITICAL_BYTES = 96 * MIB;
/** About as fast as one process can take memory. */
const FILL_BYTES_PER_MS = 2 * MIB;
/** A fork or a mapped file changes a process's size and not the total, so a baseline also expires. */
const BASELINE_LOOKS = 50;
const BUSY_GAP_MS = 10;
const SHORTEST_STEADY_GAP_MS = 60;
/** How long a killed process gets to let go of its memory. */
const DYING_MS = 10_000;
/** gVisor frees it a moment after the process has gone. */
const FREEING_MS = 50;
/** For this long after a victim has gone, what the host asks for may be what that victim held. */
const STALE_DEBT_MS = 2000;

interface Size {
  residentBytes: number;
  /** Of the files in memory that the process has open. */
  openBytes: number;
}

/**
 * Kills the offender when memory is past its limit. gVisor has no OOM killer, and Linux's would
 * thrash first and then take the largest process.
 */
export class MemoryGuard {
  /** The use at which a process is killed. It is above the limit while files keep the use there. */
  #thresholdBytes: number;
  #lastBytes = 0;
  /** The total when that was last steady, the files' part of it, and what each process had. */
  #baseline = { totalBytes: 0, fileBytes: 0, sizes: new Map<number, Size>() };
  #looksSinceBaseline = 0;
  #dying?: { pids: number[]; sinceMs: number; usedBytes: number };
  #lastDeathMs = Number.NEGATIVE_INFINITY;

  constructor(
    private readonly instance: Bootstrap,
    private readonly workload: () => number | undefined,
  ) {
    this.#thresholdBytes = this.#limitBytes;
  }

  /** It grows with the instance. */
  get #limitBytes(): number {
    return Number(this.instance.memoryMib) * MIB + AGENT_BYTES;
  }

  /** Returns how soon to look again. */
  look(standstill: Standstill): number {
    const usedBytes = memoryInUse(this.instance.kernel);
    const isSteady = Math.abs(usedBytes - this.#lastBytes) < STEADY_BYTES;
    this.#lastBytes = usedBytes;
    if (this.#dying) return this.#awaitDeaths(this.#dying, usedBytes);

    this.#thresholdBytes = Math.max(
      this.#limitBytes,
      Math.min(this.#thresholdBytes, usedBytes + STEP_BYTES),
    );
    if (usedBytes > this.#thresholdBytes) {
      const isCritical = usedBytes > this.#limitBytes + CRITICAL_BYTES;
      const shortage = {
        bytes: usedBytes - this.#thresholdBytes,
        workload: this.workload(),
        isCritical,
      };
      this.#kill(memoryOffenders(this.#uses(standstill), shortage));
      return BUSY_GAP_MS;
    }
    const isCalm = isSteady && usedBytes < this.#limitBytes;
    if (isCalm && this.#isBaselineDue(usedBytes)) this.#noteBaseline(usedBytes, standstill);
    const fillMs = (this.#thresholdBytes - usedBytes) / FILL_BYTES_PER_MS;
    return Math.max(fillMs, isSteady ? SHORTEST_STEADY_GAP_MS : BUSY_GAP_MS);
  }

  /** For memory that gVisor itself takes on the processes' behalf, which the guest cannot see. */
  free(bytes: number, standstill: Standstill): void {
    if (performance.now() - this.#lastDeathMs < STALE_DEBT_MS) return;
    const others = this.#uses(standstill).filter(({ process }) => process.pid !== this.workload());
    const isOverfull = memoryInUse(this.instance.kernel) > this.#limitBytes + CRITICAL_BYTES;
    if (!this.#dying) this.#kill(victimsForHost(others, bytes, isOverfull));
  }

  #isBaselineDue(usedBytes: number): boolean {
    const movedBytes = Math.abs(usedBytes - this.#baseline.totalBytes);
    // Near the limit, only an older baseline shows a slow leak.
    if (usedBytes + STEP_BYTES > this.#limitBytes) return movedBytes > 2 * STEP_BYTES;
    return movedBytes > STEP_BYTES || ++this.#looksSinceBaseline > BASELINE_LOOKS;
  }

  /** A starved agent skips this, to keep its time for the fork bomb that may be starving it. */
  #noteBaseline(totalBytes: number, standstill: Standstill): void {
    const sizes = new Map<number, Size>();
    const { folders, fileBytes } = filesInMemory(this.instance.kernel);
    this.#baseline.totalBytes = totalBytes;
    this.#looksSinceBaseline = 0;
    for (const pid of processIds()) {
      if (standstill.isStarved) return;
      for (const process of listProcesses([pid])) sizes.set(pid, sizeOf(process, folders));
    }
    this.#baseline = { totalBytes, fileBytes, sizes };
  }

  #kill(victims: ProcessInfo[]): void {
    killFor(Limit.MEMORY, victims);
    const pids = victims.map(({ pid }) => pid);
    this.#dying = { pids, sinceMs: performance.now(), usedBytes: Number.POSITIVE_INFINITY };
  }

  /** Waits until the victims are gone and the use has stopped falling, or else more would be killed. */
  #awaitDeaths(dying: { pids: number[]; sinceMs: number; usedBytes: number }, usedBytes: number) {
    const isAlive = listProcesses(dying.pids).some(({ isZombie }) => !isZombie);
    if (isAlive && performance.now() - dying.sinceMs < DYING_MS) return BUSY_GAP_MS;
    if (usedBytes > this.#thresholdBytes && usedBytes < dying.usedBytes - STEADY_BYTES) {
      dying.usedBytes = usedBytes;
      return FREEING_MS;
    }
    if (dying.pids.length > 0) this.#lastDeathMs = performance.now();
    this.#dying = undefined;
    this.#thresholdBytes = Math.max(this.#limitBytes, usedBytes + STEP_BYTES);
    return BUSY_GAP_MS;
  }

  #uses(standstill: Standstill): MemoryUse[] {
    const { folders, fileBytes } = filesInMemory(this.instance.kernel);
    const newFileBytes = fileBytes - this.#baseline.fileBytes;
    const living = listProcesses(processIds(), standstill.beginIfStarved).filter(
      (it) => !it.isZombie,
    );
    const uses = living.map((process) => {
      standstill.beginIfStarved();
      const now = sizeOf(process, folders);
      const before = this.#baseline.sizes.get(process.pid) ?? { residentBytes: 0, openBytes: 0 };
      // A process may well hold or open a file that has long been there.
      const written = Math.max(0, Math.min(now.openBytes - before.openBytes, newFileBytes));
      const grown = Math.max(0, now.residentBytes - before.residentBytes);
      return { process, bytes: now.residentBytes + written, grownBytes: grown + written };
    });
    standstill.end();
    return uses;
  }
}

/** The folders in memory that hold much, and how much that is in all. */
function filesInMemory(kernel: Kernel): { folders: string[]; fileBytes: number } {
  const folders = memoryFolders(kernel).filter((it) => bytesIn(it) > STEP_BYTES);
  return { folders, fileBytes: folders.reduce((sum, it) => sum + bytesIn(it), 0) };
}

function bytesIn(folder: string): number {
  if (!existsSync(folder)) return 0;
  const { blocks, bfree, bsize } = statfsSync(folder);
  return (blocks - bfree) * bsize;
}

function sizeOf({ pid, residentBytes }: ProcessInfo, folders: string[]): Size {
  return { residentBytes, openBytes: folders.length > 0 ? bytesOpenIn(folders, pid) : 0 };
}

function bytesOpenIn(folders: string[], pid: number): number {
  return openFiles(pid)
    .filter(({ path }) => folders.some((folder) => path.startsWith(`${folder}/`)))
    .reduce((sum, { link }) => sum + (orNothing(() => statSync(link).size) ?? 0), 0);
}
