import { expect, test } from "vitest";
import { systemClock } from "../core/clock.js";
import { Activity } from "./activity.js";

function withTtlOfTwoSeconds() {
  let nowMs = 0;
  const activity = new Activity({ ...systemClock, now: () => nowMs });
  const deadlineAt = (seconds: number, isReady: boolean) => {
    nowMs = seconds * 1000;
    return activity.ttlDeadlineMs("box", 2n, isReady) / 1000;
  };
  return { activity, deadlineAt };
}

test("an instance that never becomes ready sleeps five minutes later than its TTL says", () => {
  const { deadlineAt } = withTtlOfTwoSeconds();
  expect([0, 100, 301, 400].map((at) => deadlineAt(at, false))).toEqual([302, 302, 302, 302]);
});

test("only the first readiness after a start or a resume moves the TTL", () => {
  const { activity, deadlineAt } = withTtlOfTwoSeconds();
  deadlineAt(0, false);
  expect([deadlineAt(6, true), deadlineAt(7, false), deadlineAt(7.5, true)]).toEqual([8, 8, 8]);
  activity.forget("box");
  expect([deadlineAt(20, false), deadlineAt(26, true)]).toEqual([322, 28]);
});
