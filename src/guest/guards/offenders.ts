// Whom to kill when a limit is reached.

import type { ProcessInfo } from "../kernel/process-list.js";

/** Less growth than this is normal: the first for the workload, the second for any other process. */
const WORKLOAD_GROWTH_BYTES = 8 << 20;
const GROWTH_BYTES = 256 << 10;
/** A process with this many children in a sample of a fork bomb is a part of it. */
const MANY_CHILDREN = 3;

export interface MemoryUse {
  process: ProcessInfo;
  bytes: number;
  /** Since memory was last steady. All of a newer process counts. */
  grownBytes: number;
}

export interface Shortage {
  bytes: number;
  workload?: number;
  /** There is no time left to kill others first, unless that would be enough. */
  isCritical: boolean;
}

/**
 * Linux would kill the largest process, which in a session is often the one to keep. These are the ones
 * that have just grown, and the workload only after all others. There are none if files took the memory.
 */
export function memoryOffenders(uses: MemoryUse[], shortage: Shortage): ProcessInfo[] {
  const byGrowth = uses.toSorted((a, b) => b.grownBytes - a.grownBytes || b.bytes - a.bytes);
  const others = byGrowth.filter(({ process }) => process.pid !== shortage.workload);
  const [first] = byGrowth;
  const leastBytes = Math.max(WORKLOAD_GROWTH_BYTES, growthOf(fastestProgram(others)));
  if (first && first !== others[0] && first.grownBytes >= leastBytes) {
    const areOthersEnough = others.reduce((sum, { bytes }) => sum + bytes, 0) >= shortage.bytes;
    if (others.length === 0 || (shortage.isCritical && !areOthersEnough)) return [first.process];
    return largest(others, shortage.bytes);
  }
  return fastestGrowing(others, shortage.bytes);
}

/**
 * Whom to kill when the host needs memory back, or it would end the sandbox. If files took the memory,
 * waiting frees nothing, so the largest processes are killed although they have not grown.
 */
export function victimsForHost(
  others: MemoryUse[],
  bytes: number,
  isOverfull: boolean,
): ProcessInfo[] {
  const growing = fastestGrowing(others, bytes);
  return growing.length === 0 && isOverfull ? largest(others, bytes) : growing;
}

function largest(uses: MemoryUse[], bytes: number): ProcessInfo[] {
  return enoughOf(
    uses.toSorted((a, b) => b.bytes - a.bytes),
    bytes,
  );
}

/**
 * The copies of the program whose copies have grown most together, so that a crowd of small ones cannot
 * put the blame on a bystander.
 */
function fastestProgram(uses: MemoryUse[]): MemoryUse[] {
  const grown = uses.filter(({ grownBytes }) => grownBytes >= GROWTH_BYTES);
  const programs = [...groupBy(grown, ({ process }) => process.name).values()];
  return programs.sort((a, b) => growthOf(b) - growthOf(a))[0] ?? [];
}

function growthOf(uses: MemoryUse[]): number {
  return uses.reduce((sum, { grownBytes }) => sum + grownBytes, 0);
}

/** Enough of that program's copies, of those that have grown about as much as any. */
function fastestGrowing(uses: MemoryUse[], bytes: number): ProcessInfo[] {
  const byGrowth = fastestProgram(uses).toSorted((a, b) => b.grownBytes - a.grownBytes);
  const least = (byGrowth[0]?.grownBytes ?? 0) / 4;
  return enoughOf(
    byGrowth.filter(({ grownBytes }) => grownBytes >= least),
    bytes,
  );
}

/** The first few, which together have this much memory. */
function enoughOf(uses: MemoryUse[], bytes: number): ProcessInfo[] {
  const chosen: ProcessInfo[] = [];
  let freedBytes = 0;
  for (const use of uses) {
    if (freedBytes >= bytes) break;
    chosen.push(use.process);
    freedBytes += use.bytes;
  }
  return chosen;
}

export interface Bomb {
  /** Its process group, if it keeps to one. */
  group?: number;
  session: number;
  includes(process: ProcessInfo): boolean;
}

/**
 * Finds a fork bomb from a sample of all processes: the copies of the program that has the most tasks,
 * and what keeps starting them. The workload is never a part of it.
 */
export function findBomb(sample: ProcessInfo[], workload?: number): Bomb | undefined {
  const namesakes = heaviest(sample, ({ name }) => name);
  const inGroup = heaviest(namesakes, ({ group }) => group);
  const [first] = inGroup;
  if (!first) return undefined;
  // A bomb is one process group as a rule, which tells it from a shell of the same name.
  const isOneGroup = tasksOf(inGroup) >= tasksOf(namesakes) / 2;
  const isCopy = ({ name, group }: ProcessInfo) =>
    name === first.name && (!isOneGroup || group === first.group);
  const children = groupBy(sample.filter(isCopy), ({ parent }) => parent);
  const isSource = ({ pid }: ProcessInfo) => (children.get(pid)?.length ?? 0) >= MANY_CHILDREN;
  return {
    group: isOneGroup ? first.group : undefined,
    session: first.session,
    includes: (process) => process.pid !== workload && (isCopy(process) || isSource(process)),
  };
}

function heaviest<Key>(all: ProcessInfo[], keyOf: (it: ProcessInfo) => Key): ProcessInfo[] {
  return [...groupBy(all, keyOf).values()].sort((a, b) => tasksOf(b) - tasksOf(a))[0] ?? [];
}

function tasksOf(processes: ProcessInfo[]): number {
  return processes.reduce((sum, { threads }) => sum + Math.max(1, threads), 0);
}

function groupBy<Item, Key>(all: Item[], keyOf: (it: Item) => Key) {
  const groups = new Map<Key, Item[]>();
  for (const item of all) {
    const group = groups.get(keyOf(item)) ?? [];
    group.push(item);
    groups.set(keyOf(item), group);
  }
  return groups;
}
