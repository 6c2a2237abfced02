import { beforeEach, describe, expect, test } from "vitest";
import { DIGESTS } from "../../test/model/stores.js";
import { rollingBack, type TestNode, testNode } from "../../test/model/test-node.js";
import { newId } from "../core/ids.js";
import { sweep } from "../upkeep/sweep.js";

let node: TestNode;
let id: string;
beforeEach(async () => {
  node = await testNode();
  id = await node.run({}, { name: "box" });
});

const template = async (name: string, source: string, rest = {}) =>
  (await node.done("createTemplate", { name, source, ...rest })).snapshotId;
const beginFork = (source: string) =>
  node.call("forkInstance", { source, targetInstanceId: newId() });

describe("a snapshot's name", () => {
  test.each(["good", " Good ", "box/good", "ID/good", "box/SNAPSHOT", "SNAPSHOT"])(
    'may be given as "%s" to fork, roll back and delete',
    async (pattern) => {
      const snapshotId = await node.snapshot(id, "good");
      const given = pattern.replace("ID", id).replace("SNAPSHOT", snapshotId.toLowerCase());
      const fork = await node.fork(given);
      expect(node.get(fork.instanceId).lineage.sourceSnapshotId).toBe(snapshotId);
      await node.done("resumeInstance", { ...rollingBack(given), fromAnyState: true });
      await node.done("deleteSnapshot", { snapshotId: given });
      expect(node.stored()).not.toContain(snapshotId);
    },
  );

  test("is refused where it could mean two things, or means none", async () => {
    const other = await node.run({}, { name: "other" });
    const [own] = [await node.snapshot(id, "twice"), await node.snapshot(other, "twice")];
    await node.snapshot(id, "other");
    const deleting = (snapshotId: string) => node.refusal("deleteSnapshot", { snapshotId });
    expect(await deleting("twice")).toMatch(/^INVALID_SPEC: Several instances/);
    expect(await deleting(`other/${own}`)).toMatch(/^INVALID_SPEC.*belongs to instance/);
    expect(await deleting("box/none")).toMatch(/^SNAPSHOT_NOT_FOUND: Instance box has no/);
    await expect(node.fork("other")).rejects.toThrow("names both");
    await expect(node.fork("none")).rejects.toThrow("no instance or snapshot");
    await expect(node.snapshot(id, "Twice")).rejects.toThrow(own);
  });
});

test("a rollback takes INSTANCE/NAME after the SDK's own instance, unless it is another's", async () => {
  await node.snapshot(id, "good");
  await node.snapshot(await node.run({}, { name: "other" }), "good");
  await node.pause(id);
  const refusal = await node.refusal("resumeInstance", rollingBack(`${id}/other/good`));
  expect(refusal).toMatch(/^INVALID_SPEC.*belongs to instance/);
  await node.done("resumeInstance", rollingBack(`${id}/box/good`));
  expect(node.stateOf(id)).toBe("RUNNING");
});

describe("a template", () => {
  test.each(["running", "paused", "stopped"])(
    "is made of a %s instance, and outlives it",
    async (state) => {
      if (state !== "running") await node[state === "paused" ? "pause" : "stop"](id);
      const snapshotId = await template("Base", "box");
      expect(node.stateOf(id)).toBe(state.toUpperCase());
      await node.destroy(id);
      await node.wait(sweep(node.parts));
      expect(node.stored()).toEqual([snapshotId]);
      expect(node.wasRestored((await node.fork("base")).instanceId)).toBe(state !== "stopped");
      expect((await node.call("listTemplates")).templates).toMatchObject([
        { name: "base", snapshot: { snapshotId }, image: { digest: DIGESTS[1] } },
      ]);
    },
  );

  test("keeps its name unless it is replaced, which frees what it had", async () => {
    await template("base", id);
    const again = { name: "base", source: id };
    expect(await node.refusal("createTemplate", again)).toMatch(/^SNAPSHOT_NAME_CONFLICT/);
    expect([await template("base", id, { replace: true })]).toEqual(node.stored());
    expect([await template("base", "base", { replace: true })]).toEqual(node.stored());
  });

  test("is not taken for another snapshot that has its name", async () => {
    const own = await node.snapshot(id, "base");
    await template("base", own);
    await node.fork("base");
    const other = await template("base", id, { replace: true });
    for (const source of [{ source: "base" }, { sourceSnapshotId: " Base" }]) {
      const refusal = await node.refusal("forkInstance", { ...source, targetInstanceId: newId() });
      expect(refusal).toMatch(new RegExp(`^INVALID_SPEC.*${other}.*${own}`));
    }
    for (const source of [other, "box/base"]) await node.fork(source);
  });

  test("has its name from the moment that it is asked for", async () => {
    await node.call("createTemplate", { name: "base", source: id });
    await expect(template("base", id)).rejects.toThrow("already");
  });

  test("cannot be replaced while it is being made, since the earlier request might end last", async () => {
    const ready = await node.snapshot(id);
    await node.call("createTemplate", { name: "base", source: id });
    await expect(template("base", ready, { replace: true })).rejects.toThrow("being made");
  });

  test("does not follow later changes to its instance", async () => {
    await node.update(id, { ttlSeconds: 100n });
    await template("base", await node.snapshot(id));
    await node.update(id, { ttlSeconds: 200n });
    expect(node.get((await node.fork("base")).instanceId).policy.ttlSeconds).toBe(100n);
  });

  test("keeps its image", async () => {
    await template("base", id);
    await node.destroy(id);
    const removing = () => node.done("removeImage", { image: DIGESTS[1] });
    await expect(removing()).rejects.toThrow("needed by the template base");
    await node.done("deleteTemplate", { name: "base" });
    await removing();
  });
});

describe("a snapshot's files", () => {
  const ENDS = {
    list: () => node.done("deleteSnapshot", { snapshotId: "box/shared" }),
    first: () => node.done("deleteTemplate", { name: "first" }),
    second: () => node.done("deleteTemplate", { name: "second" }),
  };

  test.each([
    ["list", "first", "second"],
    ["first", "second", "list"],
  ])("go with the last reference, when they end as %s, %s, %s", async (...order) => {
    const snapshotId = await node.snapshot(id, "shared");
    await template("first", "shared");
    await template("second", "first");
    for (const reference of order) {
      expect(node.stored()).toEqual([snapshotId]);
      await ENDS[reference]();
    }
    expect([node.stored(), [...node.read.scanManifests()]]).toEqual([[], []]);
  });

  test("stay for a fork that is in progress, and go after it", async () => {
    await template("base", id);
    const fork = await beginFork("base");
    await node.call("deleteTemplate", { name: "base" });
    expect((await node.ended(fork)).error).toBeUndefined();
    expect([node.wasRestored(fork.instanceId), node.stored()]).toEqual([true, []]);
  });

  test("go when a fork that was their last reference is destroyed", async () => {
    await template("base", id);
    const fork = await beginFork("base");
    await node.call("deleteTemplate", { name: "base" });
    await node.destroy(fork.instanceId);
    expect((await node.ended(fork)).error.message).toContain("Cancelled");
    expect([node.stored(), [...node.read.scanManifests()]]).toEqual([[], []]);
  });

  test.each([
    ["deleteSnapshot", { snapshotId: "shared" }, /^CONCURRENT_OPERATION/],
    ["destroyInstance", { instanceId: "box" }, /^CONCURRENT_OPERATION/],
    ["destroyInstance", { instanceId: "box", keepSnapshots: true }, /accepted/],
  ])("get a new reference only if %s %j spares them", async (method, request, outcome) => {
    const source = await node.snapshot(id, "shared");
    await node.call(method, request);
    expect(await node.refusal("createTemplate", { name: "base", source })).toMatch(outcome);
  });
});
