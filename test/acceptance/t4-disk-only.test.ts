import { Code } from "@connectrpc/connect";
import { expect, test } from "vitest";
import {
  EventType,
  InstanceState,
  SnapshotKind,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { key, refusal } from "../support/driver.js";
import { heldFor } from "../support/host.js";
import { busyboxImage } from "../support/images.js";
import { onEachRuntime } from "../support/runtimes.js";

const image = await busyboxImage();
const process = {
  startCmd: ["sh", "-c", "echo boot >>/boots; touch /tmp/ready; exec sleep 1000"],
  readyCmd: ["test", "-e", "/tmp/ready"],
};

onEachRuntime(({ node, can }) => {
  const how = can.memorySnapshot ? "a pause with keep_memory=false" : "a default pause";

  test(`T4: ${how} keeps the disk, says DISK_ONLY, and the workload starts afresh`, async () => {
    const id = await node.run(image, { process });
    await node.sh(id, "echo kept >/disk; echo lost >/tmp/memory");

    const pause = await node.pause(id, can.memorySnapshot ? { keepMemory: false } : {});
    expect(heldFor(id)).toEqual([]);
    expect((await node.get(id)).state).toBe(InstanceState.PAUSED);
    const { snapshots } = await node.api.listSnapshots({ instanceId: id });
    expect(snapshots).toMatchObject([{ kind: SnapshotKind.DISK_ONLY }]);
    // It falls short only of a request for memory.
    const events = await node.eventsOf(pause);
    expect(pause.degraded !== "").toBe(!can.memorySnapshot);
    expect(events.some(({ type }) => type === EventType.DEGRADATION)).toBe(!can.memorySnapshot);

    expect((await refusal(node.resume(id, { requireMemory: true }))).code).toBe(
      Code.FailedPrecondition,
    );
    await node.resume(id);
    await node.untilReady(id);
    expect(await node.sh(id, "cat /disk /boots; ls /tmp")).toBe("kept\nboot\nboot\nready");
  });

  if (can.memorySnapshot) return;

  test("T4: a pause that requires memory and a checkpoint are refused, and the workload runs on", async () => {
    const instanceId = await node.run(image, { process });
    for (const call of [
      () => node.api.pauseInstance({ instanceId, requireMemory: true, ...key() }),
      () => node.api.checkpointInstance({ instanceId, ...key() }),
    ]) {
      expect(await refusal(call())).toMatchObject({
        code: Code.FailedPrecondition,
        reason: "CAPABILITY_MISSING",
      });
    }
    expect(await node.sh(instanceId, "cat /boots")).toBe("boot");
    expect((await node.api.listSnapshots({ instanceId })).snapshots).toEqual([]);
  });
});
