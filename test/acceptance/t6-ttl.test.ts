import { timestampMs } from "@bufbuild/protobuf/wkt";
import { expect, test } from "vitest";
import { EventType, InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { eventually } from "../support/driver.js";
import { onEachRuntime } from "../support/runtimes.js";
import { livesOf, runSession } from "../support/session.js";

onEachRuntime(({ node, can }) => {
  const rest = can.memorySnapshot ? InstanceState.PAUSED : InstanceState.STOPPED;

  test("T6: an idle instance is paused when its TTL ends, or stopped where memory cannot be kept", async () => {
    const id = await runSession(node);
    const lives = await livesOf(node, id);
    await node.update(id, { ttlSeconds: 1n });
    await node.untilState(id, rest);

    const events = await node.events(
      id,
      ({ type, state }) => type === EventType.STATE_CHANGED && state === rest,
    );
    const [warning, trigger] = events.filter(({ type }) => type === EventType.TTL_WARNING);
    expect(warning.opId).toBe("");
    expect(events.find(({ opId }) => opId === trigger.opId)).toBe(trigger);
    const operation = await node.api.getOperation({ opId: trigger.opId });
    const degradations = events.filter(
      ({ type, opId }) => type === EventType.DEGRADATION && opId === trigger.opId,
    );
    expect((await node.get(id)).ttlDeadline).toBeUndefined();

    await node.update(id, { ttlSeconds: 0n });
    if (can.memorySnapshot) {
      expect([operation.kind, operation.degraded, degradations]).toEqual(["pause", "", []]);
      await node.resume(id, { requireMemory: true });
      expect(await livesOf(node, id)).toEqual(lives);
    } else {
      expect(operation).toMatchObject({
        kind: "stop",
        degraded: expect.stringMatching(/TTL stops the instance/),
      });
      expect(degradations).toMatchObject([{ message: operation.degraded }]);
      expect((await node.get(id)).stopReason?.requested).toBe(true);
    }
  });

  test("T6: commands and file calls restart the TTL, and status reads do not", async () => {
    const id = await runSession(node, { ttlSeconds: 3600n });
    const deadline = async () => timestampMs((await node.get(id)).ttlDeadline);
    for (const use of [
      () => node.sh(id, "true"),
      () => node.api.statPath({ instanceId: id, path: "/" }),
    ]) {
      // The last call's end reaches the node a moment after its reply has left.
      const before = await eventually(async () => {
        const seen = await deadline();
        await node.api.getStats({ instanceId: id });
        return seen === (await deadline()) && seen < Date.now() + 3_600_000 - 100 && seen;
      });
      await use();
      expect(await deadline()).toBeGreaterThan(before);
    }
  });

  test("T6: a silent command holds the TTL off for as long as its client stays", async () => {
    const id = await runSession(node);
    const command = node.exec(id, ["sh", "-c", ": >/tmp/begun; sleep 3; echo over"]);
    await eventually(
      async () => (await node.api.statPath({ instanceId: id, path: "/tmp/begun" })).exists,
    );
    await node.update(id, { ttlSeconds: 1n });
    expect(await command).toMatchObject({ stdout: "over\n", code: 0 });
    await node.untilState(id, rest);
  });
});
