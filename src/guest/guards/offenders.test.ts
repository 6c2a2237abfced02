import { describe, expect, test } from "vitest";
import type { ProcessInfo } from "../kernel/process-list.js";
import { findBomb, type MemoryUse, memoryOffenders, victimsForHost } from "./offenders.js";

const MIB = 1 << 20;
const WORKLOAD = 10;

function processOf(pid: number, rest: Partial<ProcessInfo> = {}): ProcessInfo {
  const usual = { name: "sh", isZombie: false, parent: 2, threads: 1, residentBytes: 0 };
  return { pid, group: pid, session: pid, ...usual, ...rest };
}

function use(pid: number, mib: number, grownMib: number): MemoryUse {
  return { process: processOf(pid), bytes: mib * MIB, grownBytes: grownMib * MIB };
}

const pidsOf = (processes: ProcessInfo[]) => processes.map(({ pid }) => pid);

describe("when memory is short", () => {
  const killed = (uses: MemoryUse[], mib: number, isCritical = false) =>
    pidsOf(memoryOffenders(uses, { bytes: mib * MIB, workload: WORKLOAD, isCritical }));

  test("the process that has grown goes, and not the largest", () => {
    expect(killed([use(WORKLOAD, 50, 0), use(11, 300, 1), use(12, 150, 150)], 20)).toEqual([12]);
  });

  test("of several that have grown alike, no more go than are needed", () => {
    const compilers = [use(11, 60, 60), use(12, 80, 80), use(13, 70, 70)];
    expect(killed(compilers, 100)).toEqual([12, 13]);
  });

  test("one that has grown little is spared, even if the offender is not enough", () => {
    expect(killed([use(11, 100, 100), use(12, 300, 5)], 200)).toEqual([11]);
  });

  test("a crowd of small copies goes, and not a bystander that has grown more than each", () => {
    const copy = (pid: number) => ({ ...use(pid, 2, 2), process: processOf(pid, { name: "cc" }) });
    expect(killed([use(11, 300, 5), ...[12, 13, 14, 15].map(copy)], 3)).toEqual([12, 13]);
  });

  test("such a crowd goes too if the workload has grown more than each, but less than all", () => {
    const copy = (pid: number) => ({ ...use(pid, 6, 6), process: processOf(pid, { name: "cc" }) });
    const uses = [use(WORKLOAD, 60, 10), use(11, 300, 0), ...[12, 13, 14, 15].map(copy)];
    expect(killed(uses, 10)).toEqual([12, 13]);
  });

  test("none goes if none has grown", () => {
    expect(killed([use(WORKLOAD, 300, 4), use(11, 100, 0)], 20, true)).toEqual([]);
  });

  test("a workload that has grown goes after the others, of which the largest is first", () => {
    const workload = use(WORKLOAD, 400, 200);
    expect(killed([workload, use(11, 5, 5), use(12, 100, 0)], 20)).toEqual([12]);
    expect(killed([workload, use(11, 5, 5)], 20)).toEqual([11]);
    expect(killed([workload], 20)).toEqual([WORKLOAD]);
  });

  test("far past the limit, the workload goes at once only if the others would not be enough", () => {
    const workload = use(WORKLOAD, 400, 120);
    expect(killed([workload, use(11, 90, 90), use(12, 80, 80)], 100, true)).toEqual([11, 12]);
    expect(killed([workload, use(11, 5, 5)], 100, true)).toEqual([WORKLOAD]);
  });
});

describe("when the host wants memory back", () => {
  const idle = [use(11, 5, 0), use(12, 300, 0)];

  test("a process that has grown goes first", () => {
    expect(pidsOf(victimsForHost([...idle, use(13, 40, 40)], 30 * MIB, true))).toEqual([13]);
  });

  test("an idle one goes only if the guest itself has too much", () => {
    expect(pidsOf(victimsForHost(idle, 30 * MIB, false))).toEqual([]);
    expect(pidsOf(victimsForHost(idle, 30 * MIB, true))).toEqual([12]);
  });
});

describe("a fork bomb", () => {
  const copies = (rest: (n: number) => Partial<ProcessInfo>) =>
    Array.from({ length: 8 }, (_, n) => processOf(100 + n, rest(n)));
  const partsOf = (all: ProcessInfo[]) =>
    pidsOf(all.filter((it) => findBomb(all, WORKLOAD)?.includes(it)));

  test("is told by its group from a shell of the same name", () => {
    const bomb = copies((n) => ({ group: 100, parent: 99 + n }));
    expect(findBomb([processOf(11), ...bomb], WORKLOAD)?.group).toBe(100);
    expect(partsOf([processOf(11), ...bomb])).toEqual(pidsOf(bomb));
  });

  test("is told by its name if it leaves its group", () => {
    const bomb = copies(() => ({ name: "perl" }));
    expect(findBomb([processOf(11), ...bomb], WORKLOAD)?.group).toBeUndefined();
    expect(partsOf([processOf(11), ...bomb])).toEqual(pidsOf(bomb));
  });

  test("includes what starts its copies, unless that is the workload", () => {
    const startedBy = (parent: number) => copies(() => ({ name: "sleep", group: parent, parent }));
    expect(partsOf([processOf(11), ...startedBy(11)])).toContain(11);
    expect(partsOf([processOf(WORKLOAD), ...startedBy(WORKLOAD)])).not.toContain(WORKLOAD);
  });

  test("is not the many small processes beside one that has all the threads", () => {
    const small = copies(() => ({ group: 100 }));
    expect(partsOf([processOf(11, { name: "java", threads: 400 }), ...small])).toEqual([11]);
    expect(partsOf([processOf(WORKLOAD, { name: "java", threads: 400 }), ...small])).toEqual([]);
  });
});
