import { expect, onTestFinished, test, vi } from "vitest";
import { MemoryGuard } from "./memory-guard.js";

const guest = vi.hoisted(() => ({ processes: [], killed: [] }));
vi.mock("../files/scratch-folders.js", () => ({ memoryFolders: () => [] }));
vi.mock("../kernel/meters.js", () => ({ memoryInUse: () => 0 }));
vi.mock("../kernel/process-list.js", () => ({
  processIds: () => guest.processes.map(({ pid }) => pid),
  listProcesses: (pids) => guest.processes.filter(({ pid }) => pids.includes(pid)),
}));
vi.mock("./kills.js", () => ({
  killFor: (_, victims) => guest.killed.push(...victims.map(({ name }) => name)),
}));

test("a debt that the host measured before a kill does not cost the next command", () => {
  vi.useFakeTimers();
  onTestFinished(() => void vi.useRealTimers());
  const standstill = { beginIfStarved() {}, end() {} };
  const guard = new MemoryGuard({ memoryMib: 512n }, () => undefined);
  guest.processes = [{ pid: 10, name: "dd", residentBytes: 900 << 20 }];
  guard.free(400 << 20, standstill);
  guest.processes = [{ pid: 11, name: "rm", residentBytes: 1 << 20 }];
  guard.look(standstill);
  guard.free(400 << 20, standstill);
  expect(guest.killed).toEqual(["dd"]);

  vi.advanceTimersByTime(5000);
  guard.free(400 << 20, standstill);
  expect(guest.killed).toEqual(["dd", "rm"]);
});
