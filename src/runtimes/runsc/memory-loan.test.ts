import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { expect, onTestFinished, test } from "vitest";
import type { Paths } from "../local/paths.js";
import { RunDir } from "../local/run-dir.js";
import type { Sandbox } from "../runtime.js";
import { hostLimits } from "./limits.js";
import { grant, lendDuring, loanToLoad, reviewLoan } from "./memory-loan.js";

const MIB = 1 << 20;
const sandbox = { instanceId: "one", resources: { memMib: 512n, vcpu: 1 } } as Sandbox;
const ownBytes = Number(hostLimits(sandbox).memoryBytes);

/** A sandbox's paths, with a cgroup that has this limit and holds this much. */
function pathsWith(limitBytes: number, heldBytes: number) {
  const memory = { limitBytes, heldBytes, doubtfulBytes: 0 };
  const cgroup = {
    memory: async () => ({ ...memory }),
    isWaitingForMemory: async () => memory.heldBytes >= memory.limitBytes,
    async tryToLimitMemory({ memoryBytes }: { memoryBytes: bigint }) {
      memory.limitBytes = Number(memoryBytes);
    },
  };
  const dir = new RunDir(mkdtempSync(join(tmpdir(), "barista-loan-")));
  onTestFinished(() => rmSync(dir.path, { recursive: true }));
  return { memory, dir, paths: { cgroup: () => cgroup, runDir: () => dir } as unknown as Paths };
}

test("work that runs out of memory after it has begun is lent more", async () => {
  const { memory, paths } = pathsWith(ownBytes, 100 * MIB);
  async function work() {
    await setTimeout(300);
    memory.heldBytes = ownBytes;
    while (memory.limitBytes === ownBytes) await setTimeout(10);
    memory.heldBytes += MIB;
  }
  expect(await lendDuring(work(), sandbox, paths)).toBe(MIB);
});

test("a small loan grows when it is used up, and goes back when it is not needed", async () => {
  const { memory, paths } = pathsWith(ownBytes + MIB, ownBytes + MIB);
  await reviewLoan(sandbox, paths);
  expect(memory.limitBytes).toBeGreaterThan(ownBytes + MIB);
  memory.heldBytes = 100 * MIB;
  await reviewLoan(sandbox, paths);
  expect(memory.limitBytes).toBe(ownBytes);
});

test("a frozen sandbox keeps its grant, and no more than the largest loan", async () => {
  const { dir, paths } = pathsWith(2 ** 40, 2 ** 40);
  await grant(dir, 900 * MIB);
  expect(await lendDuring(Promise.resolve(), sandbox, paths)).toBe(2 ** 32 + 900 * MIB);
});

test("an image is lent what it has beyond the instance's memory, within a bound", () => {
  expect(loanToLoad(sandbox, 300 * MIB)).toBe(0);
  expect(loanToLoad(sandbox, 1200 * MIB)).toBe(688 * MIB);
  expect(loanToLoad(sandbox, 2 ** 40)).toBe(2 ** 32);
});
