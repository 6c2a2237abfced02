import { expect, onTestFinished, test, vi } from "vitest";
import { watchSilence } from "./silence.js";

/** Watches for ten minutes, and gives the silences that were reported. */
async function reported({ answerMs = 1e9, cpuShare = 0, isFrozen = false }) {
  vi.useFakeTimers({ now: 0 });
  onTestFinished(() => void vi.useRealTimers());
  const guest = {
    ping: (onAnswer) => setTimeout(onAnswer, answerMs),
    isFrozen: () => isFrozen,
    cpuSeconds: async () => (cpuShare * Date.now()) / 1000,
  };
  const seconds: number[] = [];
  watchSilence(guest, (silent) => seconds.push(silent));
  await vi.advanceTimersByTimeAsync(600_000);
  return seconds;
}

test.each([
  ["a slow agent is never given up", { answerMs: 19_000 }, []],
  ["a silent one in a quiet sandbox is given up after 20 s", { cpuShare: 0.1 }, [20]],
  ["a starved one is waited for", { answerMs: 110_000, cpuShare: 0.5 }, []],
  ["a busy sandbox cannot make the node wait for ever", { cpuShare: 2 }, [120]],
  ["a frozen guest owes no answer", { isFrozen: true }, []],
])("%s", async (_, guest, expected) => {
  expect(await reported(guest)).toEqual(expected);
});
