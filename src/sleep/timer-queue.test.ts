import { expect, onTestFinished, test } from "vitest";
import { SimulatedClock } from "../../test/model/clock.js";
import { TimerQueue } from "./timer-queue.js";

function running() {
  const clock = new SimulatedClock();
  const beganMs = clock.now();
  let jumpMs = 0;
  const now = () => clock.now() + jumpMs;
  const queue = new TimerQueue({ now, sleep: (ms, signal) => clock.sleep(ms, signal) });
  const fired: string[] = [];
  const stopping = new AbortController();
  onTestFinished(() => stopping.abort());
  return {
    fired,
    ended: queue.run((key) => fired.push(`${key} ${now() - beganMs}`), stopping.signal),
    stop: () => stopping.abort(),
    set: (key: string, ms?: number) => queue.set(key, ms === undefined ? ms : beganMs + ms),
    pass: (ms: number) => clock.advance(ms),
    setHostClockAhead: (ms: number) => (jumpMs += ms),
  };
}

test("each key fires once, at its time", async () => {
  const { set, pass, fired } = running();
  set("late", 2500);
  set("early", 10);
  set("past", -5);
  await pass(10_000);
  expect(fired).toEqual(["past 0", "early 10", "late 2500"]);
});

test("a key has one time, which can be brought forward, put off or taken away", async () => {
  const { set, pass, fired } = running();
  for (const key of ["sooner", "later", "never"]) set(key, 500);
  await pass(100);
  set("sooner", 200);
  set("later", 3000);
  set("never");
  await pass(10_000);
  expect(fired).toEqual(["sooner 200", "later 3000"]);
});

test("a jump of the host's clock is noticed within a second", async () => {
  const { set, pass, fired, setHostClockAhead } = running();
  set("tomorrow", 86_400_000);
  await pass(1500);
  setHostClockAhead(86_400_000);
  await pass(1000);
  expect(fired).toEqual(["tomorrow 86402000"]);
});

test("nothing fires once it is stopped", async () => {
  const { set, pass, fired, stop, ended } = running();
  set("key", 10);
  stop();
  await ended;
  await pass(100);
  expect(fired).toEqual([]);
});
