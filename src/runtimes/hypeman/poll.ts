import { setTimeout } from "node:timers/promises";

const FIRST_GAP_MS = 5;
const LONGEST_GAP_MS = 500;

/**
 * Reads until the value is the wanted one, or the time is up, and returns the last value. The daemon
 * answers many calls before their work is done.
 */
export async function pollFor<T>(
  read: () => Promise<T>,
  isWanted: (seen: T) => boolean,
  timeoutMs: number,
  signal?: AbortSignal,
): Promise<T> {
  for (const began = performance.now(); ; ) {
    const seen = await read();
    const waitedMs = performance.now() - began;
    if (isWanted(seen) || waitedMs > timeoutMs) return seen;
    await setTimeout(Math.min(FIRST_GAP_MS + waitedMs / 10, LONGEST_GAP_MS), undefined, { signal });
  }
}
