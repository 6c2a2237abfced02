import { expect, test } from "vitest";
import { resuming, rollingBack, testNode } from "../../../test/model/test-node.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";

/** Two of these fit in the node's 1024 MiB. */
const LARGE = { resources: { memMib: 400n } };

test("a start, resume or rollback that does not fit changes nothing, and works once there is room", async () => {
  const node = await testNode();
  const [instanceId, paused] = [await node.create(LARGE), await node.run(LARGE)];
  await node.pause(paused);
  const snapshotId = await node.snapshot(paused);
  const [first] = [await node.run(LARGE), await node.run(LARGE)];

  const everything = async () => [await node.call("listInstances"), node.stored()];
  const before = await everything();
  const resume = { ...resuming(paused), idempotencyKey: "the same" };
  for (const [method, request] of [
    ["startInstance", { instanceId }],
    ["resumeInstance", resume],
    ["resumeInstance", rollingBack(snapshotId)],
  ] as const) {
    expect(await node.refusal(method, request)).toMatch(
      /^RESOURCES_EXHAUSTED.*needs 400 MiB of memory, and 224 MiB are left/,
    );
  }
  expect(await everything()).toEqual(before);

  await node.stop(first);
  await node.done("resumeInstance", resume);
  expect(node.wasRestored(paused)).toBe(true);
});

test("of starts that race for the last room, only as many as fit are accepted", async () => {
  const node = await testNode();
  const ids = [];
  while (ids.length < 4) ids.push(await node.create(LARGE));
  const starts = ids.map((instanceId) => node.send("startInstance", { instanceId }));
  const results = await node.wait(Promise.allSettled(starts));
  expect(results.filter(({ status }) => status === "rejected")).toMatchObject(
    Array(2).fill({ reason: { reason: ErrorReason.RESOURCES_EXHAUSTED } }),
  );
  expect(node.parts.capacity.allocatable().memMib).toBe(224n);
});
