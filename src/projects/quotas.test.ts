import { beforeEach, expect, test } from "vitest";
import { resuming, type TestNode, testNode } from "../../test/model/test-node.js";
import { newId } from "../core/ids.js";
import { administrator } from "./callers.js";

const SIZES = { resources: { memMib: 64n, diskMib: 100n } };
const OVER = /^RESOURCES_EXHAUSTED: Project red has taken/;

let node: TestNode;
let id: string;
beforeEach(async () => {
  node = await testNode();
  node.caller = administrator("token", "red");
  id = await node.run(SIZES);
});

const setQuota = (quota: object, unlimited = []) => node.call("setQuota", { quota, unlimited });
/** A fork's or a run's later steps may be the ones that refuse. */
const failureOf = (method: string, request: object) =>
  node.done(method, request).then(
    () => "It was done.",
    ({ message }) => `RESOURCES_EXHAUSTED: ${message}`,
  );
const forking = () => ({ source: id, targetInstanceId: newId() });

test("the count of instances holds for creates and forks, in its own project alone", async () => {
  await setQuota({ instances: 1 });
  expect(await node.refusal("createInstance", node.newInstance())).toMatch(OVER);
  expect(await failureOf("forkInstance", forking())).toMatch(OVER);
  await node.as(administrator("token", "blue"), () => node.run());
  await node.destroy(id);
  await node.create();
  await setQuota({}, ["instances"]);
  await node.create();
});

test("creates that come at once do not pass the quota together", async () => {
  await setQuota({ instances: 3 });
  const sent = Array.from({ length: 6 }, () => node.send("createInstance", node.newInstance()));
  const outcomes = await node.wait(Promise.allSettled(sent));
  expect(outcomes.filter(({ status }) => status === "fulfilled")).toHaveLength(2);
});

test("memory counts while an instance runs, and a refused wake loses nothing", async () => {
  await setQuota({ memMib: 100n });
  const other = await node.create(SIZES);
  expect(await node.refusal("startInstance", { instanceId: other })).toMatch(OVER);
  expect(await failureOf("forkInstance", forking())).toMatch(OVER);
  await node.pause(id);
  await node.start(other);
  expect(await node.refusal("resumeInstance", resuming(id))).toMatch(OVER);
  await node.stop(other);
  await node.resume(id, { requireMemory: true });
});

test("a full disk quota refuses what is new, and never a pause", async () => {
  await setQuota({ diskMib: 100n });
  expect(await node.refusal("createInstance", node.newInstance(SIZES))).toMatch(OVER);
  expect(await node.refusal("createSnapshot", { instanceId: id })).toMatch(OVER);
  expect(await failureOf("pullImage", { image: "registry.invalid/app" })).toMatch(OVER);
  await node.pause(id, { requireMemory: true });
  await node.resume(id, { requireMemory: true });
  expect((await node.call("getProject")).taken).toEqual({
    instances: 1,
    memMib: 64n,
    diskMib: 100n,
  });
});

test("memory-hours stop at a pause, and outlive the instance and the node", async () => {
  await node.run({ ...SIZES, labels: { team: "b" } });
  await node.pass(360_000);
  await node.pause(id);
  await node.pass(360_000);
  await node.destroy(id);
  await node.call("getUsage");
  await node.restart();
  const { rows } = await node.call("getUsage", { byLabel: "team" });
  expect(rows).toMatchObject([
    { project: "red", labelValue: "", memoryMibHours: expect.closeTo(6.4, 1) },
    { project: "red", labelValue: "b", memoryMibHours: expect.closeTo(12.8, 1) },
  ]);
});
