import { expect, onTestFinished, test, vi } from "vitest";
import { Limit } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { noteKill, takeUnreportedKill } from "./kills.js";

// It needs the addon that only a bundle has.
vi.mock("../kernel/meters.js", () => ({}));

test("a kill is reported again if its stream turns out to be broken, and otherwise once", () => {
  vi.useFakeTimers();
  onTestFinished(() => void vi.useRealTimers());
  const [dead, live, later] = [1, 2, 3].map(() => new AbortController());
  noteKill(Limit.PROCESSES, 7);
  expect(takeUnreportedKill(dead.signal)).toBe(Limit.PROCESSES);
  dead.abort();
  expect(takeUnreportedKill(live.signal)).toBe(Limit.PROCESSES);
  vi.advanceTimersByTime(60_000);
  live.abort();
  expect(takeUnreportedKill(later.signal)).toBeUndefined();
});
