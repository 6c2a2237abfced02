import { beforeEach, expect, test } from "vitest";
import { type TestNode, testNode } from "../../test/model/test-node.js";
import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";

let node: TestNode;
beforeEach(async () => {
  node = await testNode();
});

/** The states in which a request begins, and in which it may answer. */
async function statesOfWake(spec, beginsEarly = true) {
  const id = await node.run(spec, { standbySeconds: 3600 });
  await node.until(() => node.get(id).ready);
  await node.pause(id);
  const { signal } = new AbortController();
  const use = { action: "use", wakeReason: "a test", needsReady: true, beginsEarly, signal };
  const using = node.parts.waker.whenRunning(id, use, async ({ instance }, resumed) => {
    expect(node.world.machines.get(id).sandbox.isFrozen).toBe(false);
    await resumed;
    return [InstanceState[instance.state], node.stateOf(id)];
  });
  return node.wait(using);
}

test("a request begins while its wake is being journaled, and answers after that", async () => {
  expect(await statesOfWake({})).toEqual(["RESUMING", "RUNNING"]);
});

test("a use that has not asked for that waits", async () => {
  expect(await statesOfWake({}, false)).toEqual(["RUNNING", "RUNNING"]);
});

test("no request overtakes post_restore_cmd", async () => {
  const hooks = { postRestoreCmd: ["go-on"] };
  expect(await statesOfWake({ hooks })).toEqual(["RUNNING", "RUNNING"]);
});
