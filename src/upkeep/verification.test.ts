import { expect, test } from "vitest";
import { Background } from "../core/background.js";
import { SnapshotKind, SnapshotOrigin } from "../gen/barista/node/v1alpha1/node_pb.js";
import { verifyStored } from "./verification.js";

test("a thousand images are verified one at a time, the latest pause first, with rests between", async () => {
  const records = Array.from({ length: 1000 }, (_, n) => ({
    snapshot: {
      snapshotId: String(n),
      kind: n === 1 ? SnapshotKind.DISK_ONLY : SnapshotKind.MEMORY_AND_DISK,
      origin: n === 999 ? SnapshotOrigin.REQUESTED : SnapshotOrigin.PAUSE,
    },
  }));
  const done: string[] = [];
  let [nowMs, restedMs, reading, isBusy] = [0, 0, 0, true];
  async function verify(id: string) {
    expect(++reading).toBe(1);
    await Promise.resolve();
    reading--;
    if (id === "500" && isBusy) {
      isBusy = false;
      return false;
    }
    nowMs += 10;
    return done.push(id) > 0;
  }
  const needs = {
    journal: { read: { scanManifests: () => records, findSnapshot: (id: string) => records[+id] } },
    clock: { now: () => nowMs, sleep: async (ms: number) => (restedMs += ms) },
    verifier: { verify },
  };
  await verifyStored(needs, new Background(needs.clock, console, new AbortController().signal));
  expect(new Set(done).size).toBe(999);
  expect([...done.slice(0, 2), ...done.slice(-3)]).toEqual(["998", "997", "0", "999", "500"]);
  expect(restedMs).toBeGreaterThanOrEqual(nowMs);
});
