// What a node makes of a daemon that is down, is wrong, or falls into one of its known traps.
import { setTimeout } from "node:timers/promises";
import { ulid } from "ulid";
import { afterEach, expect, onTestFinished, test } from "vitest";
import {
  ErrorReason,
  InstanceState,
  SubstrateHealth,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { eventually, key, refusal } from "../support/driver.js";
import { nodeForFile, nodeForTest } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { startRegistry } from "../support/registry.js";
import { heldElsewhere, provide } from "../support/runtimes.js";
import { livesOf, runSession } from "../support/session.js";

const settings = await provide("hypeman");
const { daemon } = settings;
const { settleMs, version } = daemon;
const node = await nodeForFile(settings);
const image = await busyboxImage();

afterEach(async () => {
  Object.assign(daemon, {
    settleMs,
    version,
    withoutAuthentication: false,
    withoutSnapshots: false,
  });
  await daemon.comeUp();
  await node.destroyAll();
});

const stateOf = async (id: string) => (await node.get(id)).state;
const vmsOf = async (id: string) => (await daemon.tagged("barista.instance_id", id)).vms;
const healthOf = async (some = node) => (await some.api.getNodeInfo({})).runtimes[0];

test("while the daemon is down, mutations fail and instances stay as they are", async () => {
  const [running, paused] = [await runSession(node), await runSession(node)];
  const lives = [await livesOf(node, running), await livesOf(node, paused)];
  await node.pause(paused);
  const spec = await node.spec(image);

  await daemon.goDown();
  expect(await node.sh(running, "echo still served")).toBe("still served");
  await node.restart("SIGKILL");
  expect((await healthOf()).health).toBe(SubstrateHealth.UNREACHABLE);
  for (const call of [
    () => node.api.createInstance({ spec, ...key() }),
    () => node.pause(running),
    () => node.stop(running),
    () => node.destroy(running),
    () => node.resume(paused),
    () => node.snapshot(paused),
  ]) {
    expect(await refusal(call())).toMatchObject({
      reason: "SUBSTRATE_UNAVAILABLE",
      message: expect.stringContaining("Start hypeman"),
    });
  }
  // A sandbox that is missed for this long counts as dead.
  await setTimeout(4000);
  expect((await node.api.listInstances({})).instances.map(({ state }) => state)).toEqual([
    InstanceState.RUNNING,
    InstanceState.PAUSED,
  ]);

  await daemon.comeUp();
  await node.resume(paused, { requireMemory: true });
  expect([await livesOf(node, running), await livesOf(node, paused)]).toEqual(lives);
});

test.each(["standby", "restore"])(
  "a daemon that dies during a %s costs no session",
  async (verb) => {
    const instanceId = await runSession(node);
    const lives = await livesOf(node, instanceId);
    if (verb === "restore") await node.pause(instanceId);
    const target = { case: "instanceId", value: instanceId } as const;
    daemon.diesAfter = verb;
    const { error } = await node.settle(
      verb === "standby"
        ? node.api.pauseInstance({ instanceId, ...key() })
        : node.api.resumeInstance({ target, ...key() }),
    );
    expect(error.reason).toBe(ErrorReason.SUBSTRATE_UNAVAILABLE);

    await daemon.comeUp();
    expect(await stateOf(instanceId)).toBe(InstanceState.FAILED);
    await (verb === "standby" ? node.start(instanceId) : node.resume(instanceId));
    expect(await livesOf(node, instanceId)).toEqual(lives);
  },
);

test("a wrong token, an open server and a missing hypervisor are each named", async () => {
  const env = { ...settings.env, HYPEMAN_API_KEY: "wrong" };
  const other = await nodeForTest({ ...settings, env });
  expect((await healthOf(other)).healthDetail).toContain("refuses the token");

  await other.restart("SIGTERM", { ...settings, hypervisor: "vz" });
  const spec = await other.spec(image);
  expect((await other.settle(other.api.createInstance({ spec, ...key() }))).error).toMatchObject({
    reason: ErrorReason.CAPABILITY_MISSING,
    message: expect.stringMatching(/cannot run vz.*firecracker/),
  });

  daemon.withoutAuthentication = true;
  expect((await refusal(node.create(image))).message).toContain("without a token");
  daemon.withoutAuthentication = false;
});

test("an old server that is slow to settle is waited for", async () => {
  Object.assign(daemon, { version: undefined, settleMs: 500 });
  expect((await healthOf()).healthDetail).toContain("of an unknown version");
  const id = await runSession(node);
  await node.pause(id);
  await node.resume(id);
  await node.pause(id);
  expect((await node.resume(id, { requireMemory: true })).degraded).toBe("");
  expect(await livesOf(node, id)).toHaveLength(1);
});

test("a first boot that fails leaves nothing, and a later one that fails keeps the disk", async () => {
  const id = await node.create(image);
  daemon.failNextBoot = true;
  await expect(node.start(id)).rejects.toThrow("did not boot");
  expect(await heldElsewhere(settings, id)).toEqual([]);

  daemon.dropNextCreateReply = true;
  await node.start(id);
  expect(await vmsOf(id)).toHaveLength(1);
  await node.sh(id, "echo kept >/disk");
  await node.stop(id);
  daemon.failNextBoot = true;
  await expect(node.start(id)).rejects.toThrow("did not boot");
  await node.start(id);
  expect(await node.sh(id, "cat /disk")).toBe("kept");
});

test("a restore that fails keeps the memory, and so does another version of the server", async () => {
  const id = await runSession(node);
  const lives = await livesOf(node, id);
  await node.pause(id);
  daemon.failNextRestore = true;
  await expect(node.resume(id)).rejects.toThrow("The memory is kept");
  daemon.version = "0.99.0";
  await expect(node.resume(id, { requireMemory: true })).rejects.toThrow("now hypeman 0.99.0");
  expect(await stateOf(id)).toBe(InstanceState.PAUSED);

  daemon.version = version;
  await node.resume(id, { requireMemory: true });
  expect(await livesOf(node, id)).toEqual(lives);
});

test("a cold boot that cannot keep the disk says so, once", async () => {
  const id = await node.run(image);
  await node.sh(id, "echo lost >/disk");
  await node.deleteSnapshot((await node.pause(id)).snapshotId);
  daemon.withoutSnapshots = true;
  expect((await node.resume(id)).degraded).toContain("its disk is lost");
  await node.sh(id, "test ! -e /disk");
  expect(await vmsOf(id)).toHaveLength(1);
  await node.stop(id);
  expect((await node.start(id)).degraded).toBe("");
});

test("a cold boot that the daemon leaves half done is finished by the next, with the disk", async () => {
  const id = await node.run(image);
  await node.sh(id, "echo kept >/disk");
  await node.deleteSnapshot((await node.pause(id)).snapshotId);
  daemon.failNextCopyBack = true;
  await expect(node.resume(id)).rejects.toThrow("failed to restore snapshot");

  // A sweep ends with the images, and has then passed over the copy.
  const before = daemon.requests.length;
  await node.restart();
  await eventually(() => daemon.requests.slice(before).some(({ path }) => path === "/images"));
  await node.start(id);
  expect(await node.sh(id, "cat /disk")).toBe("kept");
  expect((await daemon.tagged("barista.instance_id", id)).snapshots).toEqual([]);
});

test("a hypervisor that dies and leaves its socket stops the instance, and the way on is named", async () => {
  const id = await node.run(image);
  await node.sh(id, "echo kept >/disk; sync");
  daemon.keepsStaleSockets = true;
  await daemon.kill((await vmsOf(id))[0].id);
  await node.untilState(id, InstanceState.STOPPED);
  await expect(node.start(id)).rejects.toThrow("delete the hypervisor's socket");
  daemon.keepsStaleSockets = false;
  await node.start(id);
  expect(await node.sh(id, "cat /disk")).toBe("kept");
});

test("a VM that someone else deleted is reported, and not replaced by an empty one", async () => {
  const id = await node.run(image);
  await node.stop(id);
  await daemon.sdk.instances.delete((await vmsOf(id))[0].id);
  await expect(node.start(id)).rejects.toThrow("no longer has the instance's VM");
  expect(await vmsOf(id)).toEqual([]);
});

test("a sweep removes twins and leftovers by the node's tag, and nothing of another node's", async () => {
  const { nodeId } = await node.api.getNodeInfo({});
  const [live, destroyed] = [await runSession(node), await node.create(image)];
  await node.destroy(destroyed);
  const [original] = await vmsOf(live);
  await node.kill();

  const { instances } = daemon.sdk;
  async function plant(owner: string, instanceId: string) {
    const tags = { "barista.node_id": owner, "barista.instance_id": instanceId };
    const { id } = await instances.create({
      name: original.name,
      image: original.image,
      entrypoint: ["sleep", "999"],
      overlay_size: "16MB",
      tags,
    });
    await instances.stop(id);
    const snapshotTags = { ...tags, "barista.snapshot_id": ulid() };
    const snapshot = await instances.snapshots.create(id, { kind: "Stopped", tags: snapshotTags });
    return [id, snapshot.id];
  }
  await plant(nodeId, live);
  await plant(nodeId, destroyed);
  const foreign = [await plant(ulid(), live), await plant(ulid(), destroyed)];
  onTestFinished(async () => {
    for (const [vm, snapshot] of foreign)
      await instances.delete(vm).then(() => daemon.sdk.snapshots.delete(snapshot));
  });

  await node.launch();
  const left = async () =>
    [...(await instances.list()), ...(await daemon.sdk.snapshots.list())]
      .map(({ id }) => id)
      .sort();
  await expect.poll(left, { timeout: 90_000 }).toEqual([original.id, ...foreign.flat()].sort());
  expect(await livesOf(node, live)).toHaveLength(1);
});

test("the daemon pulls an image where it can, and is sent it where it cannot", async () => {
  const registry = await startRegistry();
  onTestFinished(() => registry.stop());
  const imageOf = async (id: string) => (await vmsOf(id))[0].image;
  await node.done(node.api.collectGarbage({ all: true, ...key() }));
  await node.restart();
  await eventually(async () => (await daemon.sdk.images.list()).length === 0);

  const { image: name, digest } = await registry.push(image, "agent:v1");
  const pulled = await node.run(name);
  expect(await imageOf(pulled)).toBe(`${registry.address}/agent@${digest}`);
  await node.destroy(pulled);
  await daemon.sdk.images.delete(`${registry.address}/agent@${digest}`);

  const spec = await node.spec(name);
  registry.gate = (_, response) => void response.writeHead(401).end();
  daemon.failNextConversion = true;
  const { error } = await node.settle(node.api.createInstance({ spec, ...key() }));
  expect(error.message).toContain("mkfs.erofs");
  await node.start(spec.instanceId);
  expect(await imageOf(spec.instanceId)).toMatch(/^barista\//);
});
