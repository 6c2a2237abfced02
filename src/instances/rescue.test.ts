import { beforeEach, expect, test } from "vitest";
import { type TestNode, testNode } from "../../test/model/test-node.js";

let node: TestNode;
let id: string;
beforeEach(async () => {
  node = await testNode();
  id = await node.run();
  await node.stop(id);
});

const sandbox = () => node.world.machines.get(id)?.sandbox;

/** Gives the channel, and a function that ends the read. */
async function read(instanceId = id) {
  const call = new AbortController();
  const channel = await node.wait(node.parts.rescues.channelTo(instanceId, call.signal));
  return { channel, end: () => call.abort() };
}

test("a stopped instance's files are read in a sandbox without the workload, which then goes", async () => {
  const { channel, end } = await read();
  await node.pass(10_000);
  expect([node.stateOf(id), channel.closed.aborted]).toEqual(["STOPPED", false]);
  expect(sandbox().memory.hasWorkload).toBe(false);
  end();
  await node.pass(4000);
  expect([node.stateOf(id), sandbox()]).toEqual(["STOPPED", undefined]);
});

test("a copy that makes many short calls boots once", async () => {
  const channels = new Set();
  for (let count = 0; count < 10; count++) {
    const { channel, end } = await read();
    channels.add(channel);
    end();
    await node.pass(700);
  }
  expect(channels.size).toBe(1);
});

test("an instance that is not stopped is left to the usual way", async () => {
  expect((await read(await node.run())).channel).toBeUndefined();
});

test("a start ends the read, and boots the workload", async () => {
  const { channel } = await read();
  await node.start(id);
  expect([channel.closed.aborted, sandbox().memory.hasWorkload]).toEqual([true, true]);
});

test("a boot that fails is the reader's error, and leaves nothing", async () => {
  await expect(node.whileBroken(/^health/, read)).rejects.toThrow();
  await node.pass(100);
  expect([node.stateOf(id), sandbox()]).toEqual(["STOPPED", undefined]);
});

test.each(["start", "fork"])(
  "a %s first ends a sandbox that a dead node has left",
  async (verb) => {
    await read();
    await node.whileBroken(/^list/, async () => {
      await node.restart();
      await node[verb](id);
    });
    expect(sandbox()?.memory.hasWorkload).not.toBe(false);
  },
);

test("a start that could not end such a sandbox does not let the next start adopt it", async () => {
  await read();
  await node.whileBroken(/^(list|release)/, async () => {
    await node.restart();
    await node.start(id).catch(() => {});
  });
  expect([node.stateOf(id), sandbox().memory.hasWorkload]).toEqual(["FAILED", false]);
  await node.start(id);
  expect(sandbox().memory.hasWorkload).toBe(true);
});
