import { expect, test } from "vitest";
import { EventType, InstanceState as State } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { heldFor } from "../support/host.js";
import { busyboxImage } from "../support/images.js";
import { onEachRuntime } from "../support/runtimes.js";

onEachRuntime(({ node }) => {
  test("T1: an instance is created, started, ready, stopped, started again and destroyed", async () => {
    const script =
      "echo boot >>/boots; until [ -e /tmp/go ]; do sleep 0.05; done; touch /tmp/ready; exec sleep 1000";
    const id = await node.create(await busyboxImage(), {
      process: { startCmd: ["sh", "-c", script], readyCmd: ["test", "-e", "/tmp/ready"] },
    });
    expect(heldFor(id)).toEqual([]);

    await node.start(id);
    expect(await node.get(id)).toMatchObject({ state: State.RUNNING, ready: false });
    expect(heldFor(id)).not.toEqual([]);
    await node.sh(id, "touch /tmp/go");
    await node.untilReady(id);

    await node.stop(id);
    expect(await node.get(id)).toMatchObject({
      state: State.STOPPED,
      ready: false,
      stopReason: { requested: true, exitCode: 143 },
    });
    expect(heldFor(id)).toEqual([]);

    await node.start(id);
    expect((await node.get(id)).stopReason).toBeUndefined();
    // The disk is kept, and /tmp, which is memory, is not.
    expect(await node.sh(id, "ls /tmp; touch /tmp/go")).toBe("");
    await node.untilReady(id);
    expect(await node.sh(id, "cat /boots")).toBe("boot\nboot");

    await node.destroy(id);
    expect(heldFor(id)).toEqual([]);
    const events = await node.events(id, ({ state }) => state === State.DESTROYED);
    const states = events.filter(({ type }) => type === EventType.STATE_CHANGED);
    expect(states.map(({ state }) => State[state]).join(" ")).toBe(
      "CREATING CREATED STARTING RUNNING STOPPING STOPPED STARTING RUNNING DESTROYING DESTROYED",
    );
  });
});
