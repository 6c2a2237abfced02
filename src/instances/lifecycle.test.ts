import { Code } from "@connectrpc/connect";
import { beforeEach, describe, expect, test } from "vitest";
import { resuming, rollingBack, type TestNode, testNode } from "../../test/model/test-node.js";
import { newId } from "../core/ids.js";
import {
  ErrorReason,
  EventType,
  InstanceState,
  OperationState,
  SnapshotKind,
  SnapshotOrigin,
} from "../gen/barista/node/v1alpha1/node_pb.js";

let node: TestNode;
beforeEach(async () => {
  node = await testNode();
});

const ANY_STATE = { fromAnyState: true };
const statesOf = (id: string) =>
  node.events(id, EventType.STATE_CHANGED).map(({ state }) => InstanceState[state]);

describe("already there", () => {
  test.each([
    ["start", "RUNNING"],
    ["resume", "RUNNING"],
    ["pause", "PAUSED"],
    ["stop", "STOPPED"],
  ])("is success for a %s from any state, and otherwise a refusal", async (verb, state) => {
    const id = await node.run();
    if (state !== "RUNNING") await node[verb](id);
    const before = statesOf(id);
    expect(await node[verb](id, ANY_STATE)).toMatchObject({
      state: OperationState.DONE,
      steps: [],
    });
    await expect(node[verb](id)).rejects.toMatchObject({ state: InstanceState[state] });
    expect(statesOf(id)).toEqual(before);
  });

  test("is always success for a destroy", async () => {
    const id = await node.run();
    await node.destroy(id);
    await node.destroy(id);
    expect(statesOf(id).slice(-3)).toEqual(["RUNNING", "DESTROYING", "DESTROYED"]);
  });

  test("does not hide that memory is missing, or that it was kept against the request", async () => {
    const instanceId = await node.run();
    const strict = { ...ANY_STATE, requireMemory: true };
    await node.pause(instanceId, { keepMemory: false });
    await expect(node.pause(instanceId, strict)).rejects.toThrow("without its memory");
    await node.resume(instanceId);
    await expect(node.resume(instanceId, strict)).rejects.toThrow("could not restore the memory");

    const { snapshotId } = await node.pause(instanceId);
    expect(await node.pause(instanceId, strict)).toMatchObject({ snapshotId });
    await expect(node.pause(instanceId, { ...ANY_STATE, keepMemory: false })).rejects.toThrow(
      snapshotId,
    );
    await node.resume(instanceId);
    await node.resume(instanceId, strict);
  });

  test("keeps a drained instance paused after the restart", async () => {
    const [asked, other] = [await node.run(), await node.run()];
    await node.call("drainNode");
    await node.pause(asked, ANY_STATE);
    await node.restart();
    await node.untilState(other, "RUNNING");
    expect(node.stateOf(asked)).toBe("PAUSED");
  });

  test("lets five clients pause and resume one instance at once", async () => {
    const instanceId = await node.run();
    const patient = { ...ANY_STATE, queueTimeoutMs: 10_000, requireMemory: true };
    async function client() {
      const { engine } = node.parts;
      await engine.untilDone(await node.send("pauseInstance", { instanceId, ...patient }));
      await engine.untilDone(
        await node.send("resumeInstance", { ...resuming(instanceId), ...patient }),
      );
    }
    await node.wait(Promise.all([1, 2, 3, 4, 5].map(client)));
    expect([node.stateOf(instanceId), node.wasRestored(instanceId)]).toEqual(["RUNNING", true]);
  });
});

describe("a stop from any state", () => {
  test("resumes a paused instance, so that its workload ends in order", async () => {
    const id = await node.run();
    await node.pause(id);
    await expect(node.stop(id)).rejects.toThrow("Resume it first");
    await node.stop(id, ANY_STATE);
    expect(statesOf(id).slice(-4)).toEqual(["RESUMING", "RUNNING", "STOPPING", "STOPPED"]);
    expect(node.get(id).stopReason).toMatchObject({ requested: true, exitCode: 143 });
    expect(node.stored()).toEqual([]);
  });

  test("keeps the memory of one that cannot be resumed now", async () => {
    const id = await node.run();
    const { snapshotId } = await node.pause(id);
    await expect(node.whileBroken(/^prepare /, () => node.stop(id, ANY_STATE))).rejects.toThrow(
      "The memory is kept",
    );
    expect([node.stateOf(id), node.stored()]).toEqual(["PAUSED", [snapshotId]]);
  });
});

describe("a rollback from any state", () => {
  const { MEMORY_AND_DISK, DISK_ONLY } = SnapshotKind;
  const failing = (names: RegExp, method: string, request: object) =>
    node.whileBroken(names, () => node.attempt(method, request));

  test.each<[string, SnapshotKind, (instanceId: string) => unknown]>([
    ["RUNNING", MEMORY_AND_DISK, () => {}],
    ["PAUSED", MEMORY_AND_DISK, (id) => node.pause(id)],
    ["STOPPED", DISK_ONLY, (id) => node.stop(id)],
    [
      "FAILED in a stop",
      DISK_ONLY,
      (instanceId) => failing(/^release/, "stopInstance", { instanceId }),
    ],
    [
      "FAILED with its pause",
      MEMORY_AND_DISK,
      (id) =>
        node.pause(id).then(() => failing(/^(prepare|release)/, "resumeInstance", resuming(id))),
    ],
    [
      "FAILED with a pause that has run",
      MEMORY_AND_DISK,
      (id) =>
        node.pause(id).then(() => failing(/^(duties|isAlive)/, "resumeInstance", resuming(id))),
    ],
  ])("takes one that is %s, and keeps what it displaces", async (state, kind, bringThere) => {
    const id = await node.run();
    const early = await node.snapshot(id, "early");
    await bringThere(id);
    expect(node.stateOf(id)).toBe(state.split(" ")[0]);

    const rollBack = (to: string, requireMemory: boolean) =>
      node.done("resumeInstance", { ...rollingBack(to), ...ANY_STATE, requireMemory });
    const { snapshotId } = await rollBack("early", true);
    expect(node.wasRestored(id)).toBe(true);
    expect(node.read.snapshots(id).map((it) => it.snapshot)).toMatchObject([
      { snapshotId: early },
      { snapshotId, origin: SnapshotOrigin.DISPLACED, kind },
    ]);
    await rollBack(snapshotId, kind === MEMORY_AND_DISK);
  });

  test("has to be asked for, or else a running instance is refused", async () => {
    const id = await node.run();
    const snapshotId = await node.snapshot(id);
    await expect(node.call("resumeInstance", rollingBack(snapshotId))).rejects.toMatchObject({
      code: Code.FailedPrecondition,
      message: expect.stringContaining("Pause or stop it first"),
    });
    expect([node.stateOf(id), node.stored()]).toEqual(["RUNNING", [snapshotId]]);
  });

  test("that requires memory which is not there leaves the instance running", async () => {
    const instanceId = await node.run();
    await node.stop(instanceId);
    const { snapshotId } = await node.done("createSnapshot", { instanceId, ...ANY_STATE });
    await node.start(instanceId);
    const strict = { ...rollingBack(snapshotId), ...ANY_STATE, requireMemory: true };
    expect(await node.refusal("resumeInstance", strict)).toMatch(/^SNAPSHOT_INVALIDATED/);
    expect(statesOf(instanceId).slice(-2)).toEqual(["STARTING", "RUNNING"]);
  });
});

describe("a start after a failed", () => {
  test("release ends the old sandbox and boots anew, however often that fails", async () => {
    const instanceId = await node.run();
    for (const method of ["stopInstance", "startInstance"])
      await node.whileBroken(/^release/, () => node.attempt(method, { instanceId }));
    expect(node.stateOf(instanceId)).toBe("FAILED");
    await node.start(instanceId);
    await node.pass(2000);
    expect(node.stateOf(instanceId)).toBe("RUNNING");
  });

  test("pause keeps the sandbox that has survived", async () => {
    const instanceId = await node.run();
    const { memory } = node.world.machines.get(instanceId).sandbox;
    await node.whileBroken(/^(seal|thaw)/, () => node.attempt("pauseInstance", { instanceId }));
    expect(node.stateOf(instanceId)).toBe("FAILED");
    await node.start(instanceId);
    expect(node.world.machines.get(instanceId).sandbox.memory).toBe(memory);
  });
});

describe("a run", () => {
  const WITH_PROBE = { process: { readyCmd: ["ready"] } };
  const creating = (spec = {}, rest = {}) => ({
    source: { case: "create", value: node.newInstance(spec) },
    ...rest,
  });
  const kindsOf = ({ partIds }) => partIds.map((id) => node.read.operation(id).operation.kind);

  async function untilWaiting(spec = WITH_PROBE) {
    node.world.readyRate = 0;
    const run = await node.call("runInstance", creating(spec));
    await node.pass(2000);
    expect(node.read.operation(run.opId).operation.currentStep).toBe("wait-until-ready");
    return run;
  }

  test("creates, starts and waits for readiness, across a restart", async () => {
    const run = await untilWaiting();
    await node.restart();
    node.world.readyRate = 1;
    const ended = await node.ended(run);
    expect([ended.error, kindsOf(ended)]).toEqual([undefined, ["create", "start"]]);
    expect(node.get(run.instanceId).ready).toBe(true);
  });

  test("forks a template", async () => {
    await node.done("createTemplate", { name: "base", source: await node.run() });
    const value = { source: "base", targetInstanceId: newId() };
    const run = await node.done("runInstance", { source: { case: "fork", value } });
    expect([kindsOf(run), node.wasRestored(run.instanceId)]).toEqual([["fork"], true]);
  });

  test("is refused at once for what its create would be", async () => {
    const refusal = await node.refusal("runInstance", creating({ instanceId: "x" }));
    expect(refusal).toMatch(/^INVALID_SPEC.*not a ULID/);
  });

  test("that times out keeps its instance, and says so", async () => {
    node.world.readyRate = 0;
    const run = await node.attempt("runInstance", creating(WITH_PROBE, { readyTimeoutMs: 2000 }));
    expect(run.error).toMatchObject({
      reason: ErrorReason.READY_TIMEOUT,
      message: expect.stringContaining(`barista destroy ${run.instanceId}`),
    });
    expect(node.stateOf(run.instanceId)).toBe("RUNNING");
  });

  test("that loses its id to another does not advise destroying the other's instance", async () => {
    const request = creating();
    const runs = await node.wait(Promise.all([1, 2].map(() => node.send("runInstance", request))));
    const errors = [(await node.ended(runs[0])).error, (await node.ended(runs[1])).error];
    expect(errors.filter(Boolean)).toMatchObject([
      { message: expect.stringMatching(/new one\.$/) },
    ]);
  });

  test.each([
    [0, undefined],
    [1, ErrorReason.NOT_READY],
  ])("whose workload exits with %i before it is ready has the error %s", async (code, reason) => {
    const run = await untilWaiting();
    node.world.machines.get(run.instanceId).sandbox.memory.exitCode = code;
    node.world.wake();
    expect((await node.ended(run)).error?.reason).toBe(reason);
  });

  test("that a destroy ends has the journal erase its variables afterwards", async () => {
    const run = await untilWaiting();
    await node.destroy(run.instanceId);
    expect((await node.ended(run)).error.reason).toBe(ErrorReason.NOT_READY);
    const { trace } = node.world;
    const endedAt = trace.findIndex((line) => line.includes("ended run"));
    expect(trace.findLastIndex((line) => line.includes("empty the log"))).toBeGreaterThan(endedAt);
  });
});
