import { afterEach, expect, test } from "vitest";
import {
  ErrorReason,
  EventType,
  InstanceState,
  SubstrateHealth,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { kill } from "../../src/host/processes.js";
import { eventually, key } from "../support/driver.js";
import { heldFor, pidsOf } from "../support/host.js";
import { busyboxImage } from "../support/images.js";
import { onEachRuntime } from "../support/runtimes.js";

const image = await busyboxImage();

const shell = (line) => ["sh", "-c", line];
const trapping = (action) => ({
  process: {
    startCmd: shell(`trap '${action}' TERM; touch /tmp/ready; while :; do sleep 0.05; done`),
    readyCmd: ["test", "-e", "/tmp/ready"],
  },
});

onEachRuntime(({ node, can, runtime }) => {
  afterEach(() => node.destroyAll());

  test("the runtime is healthy, and claims what this suite holds it to", async () => {
    expect((await node.api.getNodeInfo({})).runtimes).toMatchObject([
      {
        name: runtime,
        health: SubstrateHealth.HEALTHY,
        capabilities: { ...can, diskSnapshot: true, guestAgent: true },
      },
    ]);
  });

  test("a stop gives the workload its grace period to finish", async () => {
    const id = await node.run(image, trapping("sleep 0.5; echo tidied >/farewell; exit 5"));
    await node.stop(id, 60);
    expect((await node.get(id)).stopReason).toMatchObject({ requested: true, exitCode: 5 });
    await node.start(id);
    expect(await node.sh(id, "cat /farewell")).toBe("tidied");
  });

  test("a workload that outlasts the grace period is killed, and its exit code is unknown", async () => {
    const id = await node.run(image, trapping(""));
    await node.stop(id, 1);
    const { stopReason } = await node.get(id);
    expect(stopReason.exitCode).toBeUndefined();
    expect(stopReason.detail).toContain("killed");
    expect(heldFor(id)).toEqual([]);
  });

  test("a workload that exits leaves the instance STOPPED with its code", async () => {
    const id = await node.create(image, { process: { startCmd: shell("exit 42") } });
    await node.start(id);
    const { stopReason } = await node.untilState(id, InstanceState.STOPPED);
    expect(stopReason).toMatchObject({ requested: false, exitCode: 42 });
    expect(heldFor(id)).toEqual([]);
  });

  test("a workload that cannot be started is named, and holds nothing", async () => {
    const instanceId = await node.create(image, { process: { startCmd: ["no-such-agent"] } });
    const { error, opId } = await node.settle(node.api.startInstance({ instanceId, ...key() }));
    expect(error).toMatchObject({
      reason: ErrorReason.INVALID_SPEC,
      message: expect.stringContaining("no-such-agent"),
    });
    expect(await node.get(instanceId)).toMatchObject({
      state: InstanceState.FAILED,
      failedOpId: opId,
    });
    expect(heldFor(instanceId)).toEqual([]);
  });

  test("a folder of the image can be renamed, and the image itself never changes", async () => {
    const [id, sibling] = [await node.run(image), await node.run(image)];
    await node.sh(id, "mv /home /elsewhere; echo changed >/etc/group");
    expect(await node.sh(sibling, "ls /home; head -1 /etc/group")).toBe("app\nroot:x:0:");
  });

  test("a sandbox that is killed costs the memory, and not the disk", async () => {
    // A kernel of its own takes its cache with it, as in a power cut.
    const flush = runtime === "microvm" || runtime === "hypeman" ? "sync" : "";
    const id = await node.run(image);
    await node.sh(id, `echo kept >/disk; echo lost >/tmp/memory; ${flush}`);
    pidsOf(id).forEach(kill);
    expect((await node.untilState(id, InstanceState.STOPPED)).stopReason.requested).toBe(false);
    await node.start(id);
    expect(await node.sh(id, "cat /disk; ls /tmp")).toBe("kept");
  });

  test("a destroy cancels the operation in flight", async () => {
    const instanceId = await node.run(image, trapping(""));
    const stop = await node.api.stopInstance({ instanceId, graceSeconds: 600, ...key() });
    await node.destroy(instanceId);
    expect((await node.settle(stop)).error.message).toContain("Cancelled");
    await eventually(() => heldFor(instanceId).length === 0);
    expect((await node.get(instanceId)).state).toBe(InstanceState.DESTROYED);
  });

  if (!can.memorySnapshot) return;

  test("the hooks run around a pause, the second after the restore duties", async () => {
    const hooks = {
      preSnapshotCmd: shell("echo before $BARISTA_CAUSE >>/tmp/hooks"),
      postRestoreCmd: shell("echo after $BARISTA_CAUSE $BARISTA_INSTANCE_ID >>/tmp/hooks"),
    };
    const id = await node.run(image, { hooks });
    await node.pause(id);
    const { snapshots } = await node.api.listSnapshots({ instanceId: id });
    expect(snapshots[0].preSnapshotHook).toMatchObject({ ran: true, timedOut: false, exitCode: 0 });

    const events = await node.eventsOf(await node.resume(id));
    expect(await node.sh(id, "cat /tmp/hooks")).toBe(`before pause\nafter resume ${id}`);
    const restored = events.findIndex(({ type }) => type === EventType.RESTORED);
    expect(events[restored].message).toMatch(/entropy_bytes_mixed=32 .*clock_drift_ms=-?\d+/);
    expect(events[restored + 1].message).toBe("post-restore-hook");
  });

  test("hooks that hang or fail are reported, and cost no session", async () => {
    const hooks = {
      preSnapshotCmd: ["sleep", "1000"],
      preSnapshotTimeoutMs: 300,
      postRestoreCmd: shell("echo no provider >&2; exit 9"),
    };
    const id = await node.run(image, { hooks });
    await node.sh(id, "echo kept >/tmp/memory");
    expect((await node.pause(id)).degraded).toContain("HOOK_TIMEOUT");
    const { snapshots } = await node.api.listSnapshots({ instanceId: id });
    expect(snapshots[0].preSnapshotHook.timedOut).toBe(true);

    const resume = await node.resume(id);
    expect(resume.degraded).toBe("post_restore_cmd exited with 9 (no provider)");
    const degradations = (await node.eventsOf(resume)).filter(
      ({ type }) => type === EventType.DEGRADATION,
    );
    expect(degradations.map(({ message }) => message)).toEqual([resume.degraded]);
    expect(await node.sh(id, "cat /tmp/memory")).toBe("kept");
  });

  test("a destroy cancels a pause whose hook hangs", async () => {
    const hooks = { preSnapshotCmd: shell("sleep 1000"), preSnapshotTimeoutMs: 600_000 };
    const instanceId = await node.run(image, { hooks });
    const pause = await node.api.pauseInstance({ instanceId, ...key() });
    await node.destroy(instanceId);
    expect((await node.settle(pause)).error.message).toContain("Cancelled");
    await eventually(() => heldFor(instanceId).length === 0);
    expect((await node.get(instanceId)).state).toBe(InstanceState.DESTROYED);
  });
});
