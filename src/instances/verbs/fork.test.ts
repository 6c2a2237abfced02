import { expect, test } from "vitest";
import { testNode } from "../../../test/model/test-node.js";
import { newId } from "../../core/ids.js";

test("a fork that cannot be is refused with the reason, and leaves no trace", async () => {
  const node = await testNode();
  const sourceInstanceId = await node.run({}, { name: "taken" });
  const [unstarted, plain] = [await node.create(), await node.run({ runtime: "plain" })];
  for (const [request, refusal] of [
    [{}, /^INVALID_SPEC.*either the snapshot or the instance/],
    [{ sourceInstanceId, sourceSnapshotId: newId() }, /^INVALID_SPEC.*either/],
    [{ sourceSnapshotId: newId() }, /^SNAPSHOT_INVALIDATED.*no snapshot/],
    [{ sourceInstanceId: unstarted }, /^INVALID_SPEC.*it is CREATED/],
    [{ sourceInstanceId: plain }, /^CAPABILITY_MISSING.*cannot fork/],
    [{ sourceInstanceId, requireCow: true }, /^FORK_MODE_UNAVAILABLE.*full copy/],
    [{ sourceInstanceId, targetInstanceId: "../x" }, /^INVALID_SPEC.*not a ULID/],
    [{ sourceInstanceId, targetInstanceId: unstarted }, /^INVALID_SPEC.*has been used/],
    [{ sourceInstanceId, policy: { name: "taken" } }, /^INVALID_SPEC.*belongs to/],
    [{ sourceInstanceId, env: { "A=B": "" } }, /^INVALID_SPEC.*cannot name a variable/],
  ] as const) {
    const fields = { targetInstanceId: newId(), ...request };
    expect(await node.refusal("forkInstance", fields)).toMatch(refusal);
  }
  expect(node.get(sourceInstanceId).lineage).toBeUndefined();
});
