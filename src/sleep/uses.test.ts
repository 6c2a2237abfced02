import { describe, expect, test } from "vitest";
import { SimulatedClock } from "../../test/model/clock.js";
import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { ttlEndMs } from "./next-action.js";
import { Uses } from "./uses.js";

/** One instance with a TTL of 60 s. Times are in seconds since the node began. */
function watched() {
  const clock = new SimulatedClock();
  const beganMs = clock.now();
  const uses = new Uses(clock);
  const instance = { spec: { instanceId: "A" }, policy: { ttlSeconds: 60n }, leases: [] };
  return {
    uses,
    at: (seconds: number) => clock.advance(beganMs + seconds * 1000 - clock.now()),
    is(state: keyof typeof InstanceState, ready = false) {
      uses.observe({ instance: Object.assign(instance, { state: InstanceState[state], ready }) });
    },
    hold() {
      const call = new AbortController();
      uses.hold("A", call.signal);
      return () => call.abort();
    },
    declareIdle: (seconds: number) => uses.declareIdle("A", beganMs + seconds * 1000),
    sleepsAt: () => (ttlEndMs({ instance }, uses.of("A"), clock.now()) - beganMs) / 1000,
  };
}

describe("the TTL", () => {
  test("begins when the instance runs, and anew after a touch or a resume", async () => {
    const { uses, at, is, sleepsAt } = watched();
    is("STARTING");
    await at(10);
    is("RUNNING", true);
    expect(sleepsAt()).toBe(70);
    await at(20);
    uses.touch("A");
    expect(sleepsAt()).toBe(80);
    is("PAUSED");
    await at(500);
    is("RUNNING", true);
    expect(sleepsAt()).toBe(560);
  });

  test("does not run until the last hold has ended", async () => {
    const { at, is, hold, sleepsAt } = watched();
    is("RUNNING", true);
    const [endFirst, endSecond] = [hold(), hold()];
    await at(100);
    endFirst();
    await at(200);
    expect(sleepsAt()).toBe(260);
    endSecond();
    await at(230);
    expect(sleepsAt()).toBe(260);
  });

  test("heeds a hold that began while the instance slept", async () => {
    const { at, is, hold, sleepsAt } = watched();
    hold();
    for (const state of ["PAUSED", "RESUMING", "RUNNING"] as const) is(state, state === "RUNNING");
    await at(100);
    expect(sleepsAt()).toBe(160);
  });

  test("of an instance that never becomes ready ends five minutes late", async () => {
    const { at, is, sleepsAt } = watched();
    is("RUNNING");
    await at(200);
    is("RUNNING");
    expect(sleepsAt()).toBe(360);
  });

  test("is moved by the first readiness, and by no later change or checkpoint", async () => {
    const { at, is, sleepsAt } = watched();
    is("RUNNING");
    await at(10);
    is("RUNNING", true);
    expect(sleepsAt()).toBe(70);
    await at(20);
    is("RUNNING");
    expect(sleepsAt()).toBe(70);
    is("RUNNING", true);
    is("CHECKPOINTING", true);
    is("RUNNING", true);
    expect(sleepsAt()).toBe(70);
  });
});

describe("an idle declaration", () => {
  test("counts only if it was made after the node's start, the wake and the last use", async () => {
    const { at, is, hold, declareIdle } = watched();
    is("RUNNING", true);
    expect([declareIdle(-1), declareIdle(0)]).toEqual([false, true]);
    await at(10);
    is("RESUMING");
    is("RUNNING", true);
    expect([declareIdle(9), declareIdle(10)]).toEqual([false, true]);
    await at(20);
    hold()();
    expect([declareIdle(19), declareIdle(20)]).toEqual([false, true]);
  });

  test("is announced again when a use from before it ends, and taken back by a new one", () => {
    const { uses, is, hold, declareIdle } = watched();
    const holdsAtAnnouncements: number[] = [];
    uses.on("idle", (id) => holdsAtAnnouncements.push(uses.of(id).holds));
    is("RUNNING", true);
    const end = hold();
    declareIdle(0);
    end();
    hold()();
    expect([holdsAtAnnouncements, uses.of("A").isDeclaredIdle]).toEqual([[1, 0], false]);
  });
});
