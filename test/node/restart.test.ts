import { expect, test } from "vitest";
import { run } from "../../src/host/programs.js";
import { nodeForTest } from "../support/fixtures.js";
import { startNode } from "../support/node.js";
import { runServer } from "../support/workload.js";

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
