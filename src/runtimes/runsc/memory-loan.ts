// The guest agent kills a greedy process well before its sandbox is at the host's limit. But gVisor
// cannot kill one in the middle of a system call, such as a read of a large file, and the agent cannot
// see gVisor's own memory. A sandbox at the limit stands still, agent and all, until it is lent more.

import { writeFile } from "node:fs/promises";
import { freemem } from "node:os";
import { setTimeout } from "node:timers/promises";
import { readIfPresent } from "../../host/files.js";
import type { Paths } from "../local/paths.js";
import type { RunDir } from "../local/run-dir.js";
import type { Sandbox } from "../runtime.js";
import { hostLimits } from "./limits.js";

/** With less than this to spare, gVisor's own code no longer stays in memory. */
export const SPARE_BYTES = 128 << 20;
/** Twice what one `read` can fill. */
const LARGEST_LOAN_BYTES = 2 ** 32;
const GRANT_FILE = "granted-memory";
/** Go collects its garbage at least every two minutes, and then gives the memory back by degrees. */
const GRANT_MS = 10 * 60_000;
const POLL_MS = 200;

export function largestLoan(): number {
  return Math.min(LARGEST_LOAN_BYTES, Math.floor(freemem() / 2));
}

/** Lends memory to a sandbox that has too much, takes it back afterwards, and returns the excess. */
export async function reviewLoan(sandbox: Sandbox, paths: Paths): Promise<number> {
  const cgroup = paths.cgroup(sandbox.instanceId);
  const own = hostLimits(sandbox, await grantedBytes(paths.runDir(sandbox.instanceId)));
  const ownBytes = Number(own.memoryBytes);
  const { limitBytes, heldBytes, doubtfulBytes } = await cgroup.memory();
  // A limit is kept in whole pages.
  const hasLoan = limitBytes > ownBytes + 2 ** 16;
  const isTight = heldBytes + doubtfulBytes + SPARE_BYTES > ownBytes;
  const mostBytes = ownBytes + largestLoan();
  if (hasLoan && heldBytes + SPARE_BYTES < ownBytes) {
    // The kernel drops its caches to make the limit fit, if that is what they are.
    await cgroup.tryToLimitMemory(own);
  } else if (limitBytes < mostBytes && (isTight || (await cgroup.isWaitingForMemory()))) {
    // A restore or a save can leave a smaller loan, which must not stand in the way of this one.
    await cgroup.tryToLimitMemory({ ...own, memoryBytes: BigInt(mostBytes) });
  }
  return Math.max(0, heldBytes - ownBytes);
}

/**
 * Lends what the sandbox needs to get through this work, and returns what it may keep beyond its limit
 * afterwards. Nothing else lends to a sandbox that an operation is at work on.
 */
export async function lendDuring(work: Promise<void>, sandbox: Sandbox, paths: Paths) {
  const ended = Promise.allSettled([work]);
  while (!(await Promise.race([ended, setTimeout(POLL_MS)]))) {
    // The work must have ended before anything undoes it.
    await reviewLoan(sandbox, paths).catch(() => {});
  }
  await work;
  // Without a bound, a guest could raise its limit with each checkpoint that it asks for.
  const owedBytes = Math.min(await reviewLoan(sandbox, paths), LARGEST_LOAN_BYTES);
  return owedBytes + (await grantedBytes(paths.runDir(sandbox.instanceId)));
}

/** A sandbox that was saved in debt cannot be loaded without a loan. It may need less than this. */
export function loanToLoad({ resources }: Sandbox, pagesBytes: number): number {
  const excessBytes = pagesBytes - Number(resources.memMib << 20n);
  return Math.min(Math.max(0, excessBytes), LARGEST_LOAN_BYTES);
}

/** Raises the sandbox's own share for a while, so that what gVisor takes for a save or a restore is not blamed on the guest. */
export async function grant(dir: RunDir, bytes: number): Promise<void> {
  // The guest decides how large its state is.
  const granted = { bytes: Math.min(bytes, LARGEST_LOAN_BYTES), untilMs: Date.now() + GRANT_MS };
  await writeFile(dir.file(GRANT_FILE), JSON.stringify(granted));
}

export async function grantedBytes(dir: RunDir): Promise<number> {
  const { bytes, untilMs } = JSON.parse((await readIfPresent(dir.file(GRANT_FILE))) || "{}");
  return untilMs > Date.now() ? bytes : 0;
}
