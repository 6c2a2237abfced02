import { afterEach, describe, expect, test } from "vitest";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { wakesOf } from "../gateway/web.js";
import { refusal } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { GATED_CAPTURE, openGate } from "../support/gate.js";
import { livesOf, runSession } from "../support/session.js";

const node = await nodeForFile();
afterEach(() => node.destroyAll());

const stateOf = async (id) => (await node.get(id)).state;

describe("wake on use", () => {
  const WAKING = { policy: { wakeOnUse: true } };

  test("commands and file calls resume an instance that has opted in, and no other", async () => {
    const id = await runSession(node);
    const lives = await livesOf(node, id);
    await node.pause(id);
    expect(await refusal(node.sh(id, "true"))).toMatchObject({ reason: "GUEST_UNREACHABLE" });

    await node.update(id, { wakeOnUse: true });
    expect(await Promise.all(["a", "b", "c"].map((it) => node.sh(id, `echo ${it}`)))).toEqual([
      "a",
      "b",
      "c",
    ]);
    await node.pause(id);
    await node.api.statPath({ instanceId: id, path: "/log" });
    expect(await livesOf(node, id)).toEqual(lives);
    expect(await wakesOf(node, id)).toHaveLength(2);
  });

  test("looking at an instance does not wake it, and no use starts a stopped one", async () => {
    const id = await runSession(node, {}, WAKING);
    await node.pause(id);
    await Promise.all([node.get(id), node.snapshots(id), node.api.listInstances({})]);
    expect(await stateOf(id)).toBe(InstanceState.PAUSED);
    await node.resume(id);
    await node.stop(id);
    expect((await refusal(node.sh(id, "true"))).message).toContain("Start it first");
    expect(await wakesOf(node, id)).toEqual([]);
  });

  test("a command that comes during a pause runs after it", async () => {
    const id = await runSession(node, { hooks: GATED_CAPTURE }, WAKING);
    const { network } = await node.get(id);
    const pause = node.pause(id);
    await node.untilState(id, InstanceState.PAUSING);
    const command = node.sh(id, "echo late");
    await openGate(network.address);
    await pause;
    expect(await command).toBe("late");
  });
});
