import { setTimeout } from "node:timers/promises";

const FIRST_GAP_MS = 5;
const LONGEST_GAP_MS = 500;

/**
 * Looks until it sees what it wants, or the time is up, and returns the last that it saw. The daemon
 * answers many calls before their work is done.
 */
export async function lookUntil<T>(
  look: () => Promise<T>,
  isWanted: (seen: T) => boolean,
  timeoutMs: number,
  signal?: AbortSignal,
): Promise<T> {
  for (const began = performance.now(); ; ) {
    const seen = await look();
    const waitedMs = performance.now() - began;
    if (isWanted(seen) || waitedMs > timeoutMs) return seen;
    await setTimeout(Math.min(FIRST_GAP_MS + waitedMs / 10, LONGEST_GAP_MS), undefined, { signal });
  }
}
