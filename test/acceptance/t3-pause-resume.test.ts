import { expect, test } from "vitest";
import { InstanceState, SnapshotKind } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { eventually } from "../support/driver.js";
import { heldFor, untilTidied } from "../support/host.js";
import { busyboxImage } from "../support/images.js";
import { runtimesThat } from "../support/matrix.js";
import { onEachRuntime } from "../support/runtimes.js";

// The count and the secret are shell variables. The file only shows them.
const COUNTER = `secret=$(head -c 16 /dev/urandom | md5sum | cut -c1-32); n=0
  while :; do n=$((n+1)); echo $secret $n >/tmp/next; mv /tmp/next /tmp/count; sleep 0.05; done`;

onEachRuntime(({ node }) => {
  test("T3: a counter in memory goes on after a pause, and the guest has not rebooted", async () => {
    const id = await node.run(await busyboxImage(), {
      process: { startCmd: ["sh", "-c", COUNTER], readyCmd: ["test", "-e", "/tmp/count"] },
    });
    const look = async () => {
      const [secret, count, uptime] = (await node.sh(id, "cat /tmp/count /proc/uptime")).split(
        /\s/,
      );
      return { secret, count: Number(count), uptime: Number(uptime) };
    };
    const before = await eventually(async () => ((await look()).uptime > 3 ? look() : undefined));
    const { network } = await node.get(id);
    expect(heldFor(id, network?.address)).not.toEqual([]);

    await node.pause(id, { requireMemory: true });
    await untilTidied(id, network?.address);
    const { snapshots } = await node.api.listSnapshots({ instanceId: id });
    expect(snapshots).toMatchObject([{ kind: SnapshotKind.MEMORY_AND_DISK }]);
    expect(await node.get(id)).toMatchObject({
      state: InstanceState.PAUSED,
      latestSnapshotId: snapshots[0].snapshotId,
    });

    expect((await node.resume(id)).degraded).toBe("");
    const after = await look();
    expect(after.secret).toBe(before.secret);
    expect(after.count).toBeGreaterThanOrEqual(before.count);
    expect(after.uptime).toBeGreaterThan(before.uptime);
    await eventually(async () => (await look()).count > after.count);
  });
}, runtimesThat("memorySnapshot"));
