import { expect, test } from "vitest";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { run } from "../../src/host/programs.js";
import { nodeForTest } from "../support/fixtures.js";
import { pidsOf } from "../support/host.js";
import { startNode } from "../support/node.js";
import { runServer } from "../support/workload.js";

test.each(["SIGTERM", "SIGKILL"])(
  "running and paused instances outlive a %s of the node",
  async (signal) => {
    const node = await nodeForTest();
    const [running, paused] = [await runServer(node), await runServer(node)];
    const before = [await running.ask("state"), await paused.ask("state")];
    const { nodeId } = await node.api.getNodeInfo({});
    await node.pause(paused.id);

    await node.kill(signal);
    expect(node.process.exitCode).toBe(signal === "SIGTERM" ? 0 : null);
    expect(await running.ask("state")).toEqual(before[0]);
    await node.launch();

    expect((await node.api.getNodeInfo({})).nodeId).toBe(nodeId);
    expect((await node.get(paused.id)).state).toBe(InstanceState.PAUSED);
    await node.resume(paused.id, { requireMemory: true });
    // The new node has adopted the old sandbox, and can do all with it that the old one could.
    await node.pause(running.id);
    expect(pidsOf(running.id)).toEqual([]);
    await node.resume(running.id, { requireMemory: true });
    expect([await running.ask("state"), await paused.ask("state")]).toEqual(before);
  },
);

test("a second node on the same data directory is refused, and the first is unharmed", async () => {
  const node = await nodeForTest();
  const { ask } = await runServer(node);
  await expect(startNode({ dataDir: node.dataDir })).rejects.toThrow(/Another node is using/);
  expect(await ask("echo?127.0.0.1")).toBe(true);
});

test("a node that stops with no sandbox takes its firewall rules away", async () => {
  const node = await nodeForTest();
  const { nodeId } = await node.api.getNodeInfo({});
  expect(await run("nft", ["list", "tables"])).toContain(nodeId);
  await node.kill();
  expect(await run("nft", ["list", "tables"])).not.toContain(nodeId);
});
