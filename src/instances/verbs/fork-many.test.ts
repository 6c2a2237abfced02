import { beforeEach, expect, test } from "vitest";
import { type TestNode, testNode } from "../../../test/model/test-node.js";
import { newId } from "../../core/ids.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";

let node: TestNode;
beforeEach(async () => {
  node = await testNode();
});

const partsOf = ({ partIds }) => partIds.map((id) => node.read.operation(id).operation);
const forksOf = (operation) =>
  partsOf(operation)
    .filter(({ kind }) => kind === "fork")
    .map(({ instanceId }) => instanceId)
    .sort();

test("several forks share one capture, which then goes, and have names and labels of their own", async () => {
  const source = await node.run({ labels: { team: "a" } });
  const targets = [{ labels: { role: "first" } }];
  const request = { source, count: 3, targets, policy: { name: "try" } };
  const operation = await node.done("forkInstance", request);
  expect(partsOf(operation).map(({ kind }) => kind)).toEqual(["capture", "fork", "fork", "fork"]);
  expect(operation).toMatchObject({ instanceId: "", frozeWorkload: true, degraded: "" });
  expect(forksOf(operation).map((id) => node.wasRestored(id))).toEqual([true, true, true]);
  expect(["try-1", "try-3"].map((name) => node.get(name).spec.labels)).toEqual([
    { team: "a", role: "first" },
    { team: "a" },
  ]);
  expect([node.stored(), [...node.read.scanManifests()]]).toEqual([[], []]);
});

test("forks of a stopped instance boot on its disk and say so, and it stays stopped", async () => {
  const source = await node.run();
  await node.stop(source);
  const operation = await node.done("forkInstance", { source, count: 2 });
  expect(operation.degraded).toContain("cold boot");
  const states = [source, ...forksOf(operation)].map((id) => node.stateOf(id));
  expect(states).toEqual(["STOPPED", "RUNNING", "RUNNING"]);
});

test("when one fails, the error names the forks that were made, and they run on", async () => {
  const source = await node.run({ resources: { memMib: 300n } });
  const operation = await node.attempt("forkInstance", { source, count: 4 });
  const made = forksOf(operation);
  expect(operation.error.reason).toBe(ErrorReason.RESOURCES_EXHAUSTED);
  expect(made.map((id) => node.stateOf(id))).toEqual(["RUNNING", "RUNNING"]);
  for (const id of made) expect(operation.error.message).toContain(id);
  expect(node.stored()).toEqual([]);
});

test("after a restart, a failure does not hide a fork that had been begun", async () => {
  const source = await node.run();
  await node.pause(source);
  const targets = Array.from({ length: 9 }, () => ({ instanceId: newId() }));
  const operation = await node.call("forkInstance", { source, count: 9, targets });
  const ids = targets.map(({ instanceId }) => instanceId);
  await node.until(() => node.read.findInstance(ids[8]));
  // This fails the first fork that is still open. Those that are DONE would free a turn before it.
  const isOpen = (id: string) => node.read.openOperationOn(id);
  await node.call("destroyInstance", { instanceId: ids.find(isOpen) });
  await node.restart();
  expect(forksOf(await node.ended(operation))).toEqual(ids);
});

test.each([
  [{ count: 1001 }, "from 1 to 1000"],
  [{ count: 2, targetInstanceId: newId() }, "one id"],
  [{ count: 2, targets: [{}, {}, {}] }, "Raise the count"],
  [{ count: 1, targets: [{}] }, "count above 1"],
])("%j is refused", async (request, text) => {
  expect(await node.refusal("forkInstance", { source: await node.run(), ...request })).toContain(
    text,
  );
});
