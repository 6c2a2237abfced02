import { expect, test } from "vitest";
import { SnapshotKind, SnapshotOrigin } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Context } from "./repeat.js";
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
  const services = {
    journal: { read: { snapshots: () => records, findSnapshot: (id: string) => records[+id] } },
    clock: { now: () => nowMs, sleep: async (ms: number) => (restedMs += ms) },
    verifier: { verify },
  };
  await verifyStored({ services, signal: new AbortController().signal } as unknown as Context);
  expect(new Set(done).size).toBe(999);
  expect([...done.slice(0, 2), ...done.slice(-3)]).toEqual(["998", "997", "0", "999", "500"]);
  expect(restedMs).toBeGreaterThanOrEqual(nowMs);
});
