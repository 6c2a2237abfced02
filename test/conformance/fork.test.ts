import { Code } from "@connectrpc/connect";
import { ulid } from "ulid";
import { afterEach, expect, test } from "vitest";
import { EventType, ForkMode, InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { megabytes } from "../support/bulk.js";
import { expectNoOrphans } from "../support/crash.js";
import { eventually, key, refusal } from "../support/driver.js";
import { meetsAll } from "../support/extent.js";
import { GATED_CAPTURE, openGate } from "../support/gate.js";
import { askAgent } from "../support/guest-call.js";
import { busyboxImage } from "../support/images.js";
import { recordOf } from "../support/journal.js";
import { onEachRuntime } from "../support/runtimes.js";
import { livesOf, runSession } from "../support/session.js";

const hooks = {
  preSnapshotCmd: ["sh", "-c", "echo pre $BARISTA_CAUSE >>/hooks"],
  postRestoreCmd: [
    ...["sh", "-c"],
    "head -c 16 /dev/urandom | md5sum >/draw; echo post $BARISTA_CAUSE $BARISTA_INSTANCE_ID >>/hooks",
  ],
};

onEachRuntime(({ node, can, runtime, settings }) => {
  afterEach(() => node.destroyAll());
  const attempt = (request: object) =>
    refusal(node.api.forkInstance({ targetInstanceId: ulid(), ...key(), ...request }));

  if (!can.cowFork && !can.fullCopyFork) {
    test("a fork is refused", async () => {
      const sourceInstanceId = await node.create(await busyboxImage());
      expect(await attempt({ sourceInstanceId })).toMatchObject({ reason: "CAPABILITY_MISSING" });
    });
    return;
  }
  const mode = can.cowFork ? ForkMode.COW : ForkMode.FULL_COPY;
  const mark = (id: string, text: string) => node.sh(id, `echo ${text} | tee /disk >/tmp/memory`);
  const marks = (id: string) => node.sh(id, "cat /disk /tmp/memory | xargs");

  test("forks go on from their snapshot, each with all of its own, and outlive their parent", async () => {
    const parent = await runSession(node, { hooks, labels: { team: "a", role: "parent" } });
    const lives = await livesOf(node, parent);
    await mark(parent, "before");
    const snapshotId = await node.snapshot(parent, "template");
    await mark(parent, "after");
    const request = { labels: { role: "fork" }, env: { WHO: "fork" }, requireCow: can.cowFork };
    const forks = await Promise.all([node.fork(snapshotId, request), node.fork(snapshotId)]);
    const [first, second] = forks.map(({ instanceId }) => instanceId);
    const all = [parent, first, second];

    for (const operation of forks) {
      const id = operation.instanceId;
      expect(operation).toMatchObject({ actualForkMode: mode, degraded: "" });
      const types = (await node.eventsOf(operation)).map(({ type }) => type);
      expect(types).toEqual(
        expect.arrayContaining([EventType.LINEAGE_RECORDED, EventType.RESTORED]),
      );
      expect((await node.get(id)).lineage).toMatchObject({
        lineageId: parent,
        parentInstanceId: parent,
        sourceSnapshotId: snapshotId,
      });
      expect(await livesOf(node, id)).toEqual(lives);
      expect(await marks(id)).toBe("before before");
      expect(await node.sh(id, "cat /hooks")).toBe(`pre checkpoint\npost fork ${id}`);
      expect(await node.sh(id, "hostname; hostname -i >/dev/null")).toBe(id.toLowerCase());
    }
    expect((await node.get(first)).spec?.labels).toEqual({ team: "a", role: "fork" });
    expect(await node.sh(first, "echo $WHO")).toBe("fork");

    const addresses = await Promise.all(
      all.map(async (id) => (await node.get(id)).network?.address),
    );
    const draws = await Promise.all(all.map((id) => node.sh(id, "cat /draw")));
    const tokens = all.map((id) => recordOf(node, id).bootstrap.token);
    expect([addresses, draws, tokens].map((it) => new Set(it).size)).toEqual([3, 3, 3]);
    const answers = await Promise.all(tokens.map((token) => askAgent(addresses[1], token)));
    expect(answers).toEqual([Code.Unauthenticated, "ok", Code.Unauthenticated]);

    await mark(first, "first");
    expect(await Promise.all(all.map(marks))).toEqual([
      "after after",
      "first first",
      "before before",
    ]);
    await node.destroy(parent);
    await node.restart();
    await node.pause(first);
    await node.resume(first, { requireMemory: true });
    expect([await marks(first), await marks(second)]).toEqual(["first first", "before before"]);
    expect(await livesOf(node, first)).toEqual(lives);
    await expectNoOrphans(node, settings);
  });

  if (!meetsAll(runtime)) return;

  test("a running instance is forked and runs on, and so is its fork, and a paused one", async () => {
    const parent = await runSession(node, { hooks }, { policy: { name: "p", ttlSeconds: 3600n } });
    const lives = await livesOf(node, parent);
    await node.sh(parent, `${megabytes(8)} >/tmp/large`);
    const operation = await node.fork("", { sourceInstanceId: "p", policy: { name: "child" } });
    expect(operation).toMatchObject({ actualForkMode: mode, frozeWorkload: true, degraded: "" });
    const child = operation.instanceId;
    expect((await node.get(child)).policy).toMatchObject({ name: "child", ttlSeconds: 3600n });
    expect(await node.sh(parent, "tail -1 /hooks")).toBe(`post checkpoint ${parent}`);

    // Part of this memory is the parent's, and part is the child's own.
    const overwrite = "dd if=/dev/urandom of=/tmp/large bs=4k seek=700 count=500 conv=notrunc";
    const sum = await node.sh(child, `${overwrite}; md5sum /tmp/large`);
    const grandchild = (await node.fork("", { sourceInstanceId: child })).instanceId;
    expect((await node.get(grandchild)).lineage).toMatchObject({
      lineageId: parent,
      parentInstanceId: child,
    });
    await mark(child, "paused");
    const { snapshotId } = await node.pause(child);
    const last = (await node.fork(snapshotId, { requireMemory: true })).instanceId;
    await node.resume(child, { requireMemory: true });

    for (const id of [parent, child, grandchild, last])
      expect(await livesOf(node, id)).toEqual(lives);
    for (const id of [child, grandchild, last]) {
      expect(await node.sh(id, "md5sum /tmp/large")).toBe(sum);
    }
    expect(await marks(last)).toBe("paused paused");
    expect(await node.snapshots("")).toEqual([]);
    await expectNoOrphans(node, settings);
  });

  test("a compacted snapshot is forked and rolled back to, and a compacted pause is resumed", async () => {
    const id = await runSession(node);
    const lives = await livesOf(node, id);
    await mark(id, "template");
    const snapshotId = await node.snapshot(id);
    await mark(id, "paused");
    await node.pause(id);
    expect(await node.gc()).toMatchObject({ degraded: "", removed: { compactedSnapshots: 2 } });
    const { snapshots } = await node.api.getDiskUsage({});
    expect(snapshots?.allocatedBytes).toBeLessThan(1 << 20);

    const forked = await node.fork(snapshotId, { requireMemory: true });
    expect(forked.actualForkMode).toBe(mode);
    await node.resume(id, { requireMemory: true });
    expect(await marks(id)).toBe("paused paused");
    // The fork needs nothing that a collection takes away.
    await node.gc();
    await node.pause(id);
    await node.resumeSnapshot(snapshotId, { requireMemory: true });
    for (const each of [id, forked.instanceId]) {
      expect(await marks(each)).toBe("template template");
      expect(await livesOf(node, each)).toEqual(lives);
    }
    await node.destroyAll();
    await node.gc();
    expect((await node.api.getDiskUsage({})).pages?.allocatedBytes).toBeLessThan(256 << 10);
  });

  if (can.cowFork) return;

  test("a fork of what has no memory boots on its disk and says so, or fails and leaves nothing", async () => {
    const parent = await runSession(node);
    const [life] = await livesOf(node, parent);
    await node.stop(parent);
    const { instanceId, degraded } = await node.fork("", { sourceInstanceId: parent });
    expect(degraded).toMatch(/SNAPSHOT_INVALIDATED: the memory was not restored/);
    expect(await livesOf(node, instanceId)).toEqual([life, expect.any(String)]);

    const targetInstanceId = ulid();
    const strict = { sourceInstanceId: parent, targetInstanceId, requireMemory: true };
    await expect(node.fork("", strict)).rejects.toThrow(/Only the disk was kept/);
    expect((await node.get(targetInstanceId)).state).toBe(InstanceState.DESTROYED);
    await expectNoOrphans(node, settings);
  });

  test("forks of one instance that come at once take turns, and a repeated one is made once", async () => {
    const sourceInstanceId = await runSession(node);
    const request = { sourceInstanceId, targetInstanceId: ulid(), ...key() };
    const requests = [request, request, { sourceInstanceId }, { sourceInstanceId }];
    const forks = await Promise.all(requests.map((each) => node.fork("", each)));
    expect(new Set(forks.map(({ instanceId }) => instanceId)).size).toBe(3);
  });

  test("a fork that waits for its parent's turn can be destroyed meanwhile", async () => {
    const instanceId = await runSession(node, { hooks: GATED_CAPTURE });
    const { address } = (await node.get(instanceId)).network;
    const checkpoint = await node.api.checkpointInstance({ instanceId, ...key() });
    const request = { sourceInstanceId: instanceId, targetInstanceId: ulid(), ...key() };
    const fork = await node.api.forkInstance(request);
    await eventually(
      async () =>
        (await node.api.getOperation({ opId: fork.opId })).currentStep === "capture-source",
    );
    await node.destroy(request.targetInstanceId);
    expect((await node.settle(fork)).error?.message).toMatch(/destroy/i);

    await openGate(address);
    const { snapshotId } = await node.done(checkpoint);
    expect(await node.snapshots("")).toMatchObject([{ snapshotId }]);
    await expectNoOrphans(node, settings);
  });

  test("the agent's leave to name the host is not the workload's", async () => {
    const id = await runSession(node);
    expect((await node.exec(id, ["hostname", "mine"])).stderr).toMatch(/not permitted/);
  });
});
