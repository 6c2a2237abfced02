import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { Code } from "@connectrpc/connect";
import { expect, test } from "vitest";
import { testNode } from "../../test/model/test-node.js";
import { InstanceState, TtlAction } from "../gen/barista/node/v1alpha1/node_pb.js";

test("a rename frees the old name, and changes nothing else", async () => {
  const node = await testNode();
  const policy = { name: "before", ttlSeconds: 60n, ttlAction: TtlAction.STOP };
  const id = await node.create({}, policy);
  const { spec } = node.get(id);
  const renamed = await node.call("updateInstance", {
    instanceId: "before",
    policy: { name: "After", ttlSeconds: 1n },
    updateMask: { paths: ["policy.name"] },
  });
  expect(renamed).toMatchObject({ spec, policy: { ...policy, name: "after" } });
  expect(node.get("after")).toEqual(renamed);
  expect((await node.update("after", { name: "after" })).policy).toEqual(renamed.policy);

  const other = await node.create({}, { name: "before" });
  await expect(node.update(other, { name: "after" })).rejects.toThrow(id);
  await node.update(id, { name: "" });
  await node.update(other, { name: "after" });
  expect(node.get("after").spec.instanceId).toBe(other);
});

test("a bad update is refused by name, and none of it is applied", async () => {
  const node = await testNode();
  const instanceId = await node.create();
  const before = node.get(instanceId);
  const withTtl = (policy: object) => () => node.update(instanceId, { ttlSeconds: 5n, ...policy });
  const masked = (paths?: string[]) => () =>
    node.call("updateInstance", {
      instanceId,
      policy: { ttlSeconds: 5n },
      updateMask: paths && { paths },
    });

  for (const [update, named] of [
    [masked(), "update_mask"],
    [masked([]), "update_mask"],
    [masked(["ttl_seconds", "labels"]), '"labels"'],
    [masked(["*"]), '"*"'],
    [withTtl({ name: "no spaces" }), '"no spaces"'],
    [withTtl({ name: instanceId }), "not an id"],
    [withTtl({ ttlAction: 99 }), "99"],
    [withTtl({ deadline: timestampFromMs(node.world.clock.now() - 1) }), "deadline"],
    [withTtl({ deadline: { seconds: 2n ** 62n } }), "9999"],
  ] as const) {
    const message = expect.stringContaining(named);
    await expect(update()).rejects.toMatchObject({ code: Code.InvalidArgument, message });
  }
  expect(node.get(instanceId)).toEqual(before);

  await expect(node.update("nobody", { name: "x" })).rejects.toMatchObject({ code: Code.NotFound });
  await node.destroy(instanceId);
  await expect(withTtl({})()).rejects.toMatchObject({ code: Code.FailedPrecondition });
});

test("an update during an operation holds after it", async () => {
  const node = await testNode();
  const instanceId = await node.run();
  const pause = await node.call("pauseInstance", { instanceId });
  expect((await node.update(instanceId, { name: "busy" })).state).toBe(InstanceState.PAUSING);
  await node.ended(pause);
  expect(node.stateOf("busy")).toBe("PAUSED");
});
