import { readdirSync } from "node:fs";
import { join } from "node:path";
import { Sandbox } from "e2b";
import { afterEach, expect, test } from "vitest";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { eventually, key } from "../support/driver.js";
import { busyboxImage } from "../support/images.js";
import { allPages, e2bNode, failure, serveHello, sh } from "./support.js";

const { node, visit } = await e2bNode();
afterEach(async () => {
  await node.destroyAll();
  for (const { name } of (await node.api.listTemplates({})).templates) {
    await node.done(node.api.deleteTemplate({ name, ...key() }));
  }
});

const untilSnapshotsOnDisk = (count: number) =>
  eventually(() => readdirSync(join(node.dataDir, "snapshots")).length === count);
const makeTemplate = (name: string, source: string) =>
  node.done(node.api.createTemplate({ name, source, ...key() }));
const listed = async (options = {}) =>
  (await allPages(Sandbox.listSnapshots(options))).map((page) => page.map((it) => it.snapshotId));

test("a snapshot has memory and files, and outlives the timeout of its sandbox", async () => {
  const source = await Sandbox.create({ metadata: { of: "source" }, envs: { A: "1", B: "1" } });
  await source.files.write("/note", "before");
  const cat = await source.commands.run("cat", { background: true, stdin: true, timeoutMs: 0 });
  await cat.sendStdin("one ");
  const { snapshotId } = await source.createSnapshot();
  await source.files.write("/note", "after");
  await cat.sendStdin("two");
  await cat.closeStdin();
  expect((await cat.wait()).stdout).toBe("one two");
  await source.setTimeout(0);
  await node.untilState(source.sandboxId, InstanceState.DESTROYED);

  const copy = await Sandbox.create(snapshotId, { envs: { B: "2" }, allowInternetAccess: false });
  expect(await sh(copy, "echo $(cat /note) $A $B $E2B_SANDBOX_ID")).toBe(
    `before 1 2 ${copy.sandboxId}`,
  );
  expect(await copy.commands.list()).toMatchObject([{ pid: cat.pid }]);
  const info = await copy.getInfo();
  expect(info).toMatchObject({ templateId: snapshotId, allowInternetAccess: false });
  expect(info.metadata).toEqual({});

  expect(await Sandbox.deleteSnapshot(snapshotId)).toBe(true);
  expect(await Sandbox.deleteSnapshot(snapshotId)).toBe(false);
  expect(await failure(Sandbox.create(snapshotId))).toMatch(/404: There is no snapshot/);
  expect(await copy.files.read("/note")).toBe("before");
});

test("a sandbox from a snapshot keeps the network settings that its create does not name", async () => {
  const closed = { allowInternetAccess: false, network: { allowPublicTraffic: false } };
  const { snapshotId } = await (await Sandbox.create(closed)).createSnapshot();
  const open = { allowInternetAccess: true, network: { allowPublicTraffic: true } };
  for (const named of [{}, { allowInternetAccess: true }, { network: open.network }]) {
    const info = await (await Sandbox.create(snapshotId, named)).getInfo();
    expect(info).toMatchObject({ ...closed, ...named });
  }
});

test("a name goes to the newest snapshot, comes before an image's, and survives a kill", async () => {
  const sandbox = await Sandbox.create();
  expect(await sandbox.createSnapshot({ name: "base" })).toEqual({
    snapshotId: "base",
    names: ["base"],
  });
  await sandbox.files.write("/note", "newest");
  await sandbox.pause();
  await sandbox.createSnapshot({ name: "base" });
  await sandbox.createSnapshot({ name: "other" });
  expect(await failure(sandbox.createSnapshot({ name: "No Good" }))).toMatch(/400.*a-z, 0-9/);
  await sandbox.kill();
  // Nothing is left of the first snapshot, or of the pause.
  await untilSnapshotsOnDisk(2);

  const copy = await Sandbox.create();
  expect(await copy.files.read("/note")).toBe("newest");
  expect(await listed({ limit: 1 })).toEqual([["other"], ["base"]]);
  expect(await listed({ name: "base" })).toEqual([["base"]]);
  expect(await listed({ sandboxId: sandbox.sandboxId })).toEqual([["other", "base"]]);
  expect(await copy.listSnapshots().nextItems()).toEqual([]);
});

test("forks go on from one moment of their parent, each on its own", async () => {
  const lifecycle = { onTimeout: "pause", autoResume: true } as const;
  const parent = await Sandbox.create({ metadata: { job: "7" }, lifecycle });
  await parent.files.write("/tmp/note", "parent");
  const line = "read go; yes | head -c 6000000; touch /tmp/finished; sleep 1000";
  const { pid } = await parent.commands.run(line, { background: true, stdin: true, timeoutMs: 0 });
  const forks = (await parent.fork({ count: 2 })) as Sandbox[];
  await forks[0].files.write("/tmp/note", "first");
  await forks[0].commands.sendStdin(pid, "\n");
  await parent.pause();
  forks.push(...((await Sandbox.fork(parent.sandboxId)) as Sandbox[]));

  const notes = await Promise.all(forks.map((it) => it.files.read("/tmp/note")));
  expect(notes).toEqual(["first", "parent", "parent"]);
  for (const fork of forks) {
    expect(await fork.commands.list()).toMatchObject([{ pid }]);
    expect(await fork.getInfo()).toMatchObject({ metadata: { job: "7" }, lifecycle });
  }
  expect((await parent.getInfo()).state).toBe("paused");
  // The command's output is owed to no client in the fork, so it is not held up for one.
  await eventually(() => forks[0].files.exists("/tmp/finished"));
  await parent.connect();
  await untilSnapshotsOnDisk(0);
});

test("the API key reaches no instance, fork or snapshot that another client made", async () => {
  const sandbox = await Sandbox.create();
  const { instanceId } = await node.fork("", { sourceInstanceId: sandbox.sandboxId });
  await node.snapshot(instanceId, "e2b-theirs-0123abcd");
  const ofOurs = await node.snapshot(sandbox.sandboxId, "by-hand");
  await makeTemplate("theirs", ofOurs);

  expect(await Sandbox.list().nextItems()).toMatchObject([{ sandboxId: sandbox.sandboxId }]);
  expect(await failure(Sandbox.connect(instanceId))).toMatch(/^SandboxNotFoundError/);
  expect(await Sandbox.kill(instanceId)).toBe(false);
  expect(await listed()).toEqual([[]]);
  for (const name of ["theirs", "by-hand", ofOurs])
    expect(await Sandbox.deleteSnapshot(name)).toBe(false);
  expect(await failure(Sandbox.create(ofOurs))).toMatch(/404/);
  expect(await failure(sandbox.createSnapshot({ name: "Theirs" }))).toMatch(/409.*cannot replace/);
  expect(await node.snapshots("")).toHaveLength(2);
  const { templates } = await node.api.listTemplates({});
  expect(templates).toMatchObject([{ name: "theirs", snapshot: { snapshotId: ofOurs } }]);
});

test("a template of the node's gives a sandbox like any other, with no way to the host", async () => {
  const startCmd = ["sh", "-c", "until [ -e /end ]; do sleep 0.1; done; echo ended >> /ends"];
  const spec = {
    process: { startCmd },
    network: { allowHostPorts: [8000], allowNets: ["10.0.0.0/8"] },
  };
  const id = await node.run(await busyboxImage(), spec, { policy: { ttlSeconds: 1000n } });
  await makeTemplate("warm", id);
  await node.sh(id, "touch /end").catch(() => {});
  await node.untilState(id, InstanceState.STOPPED);
  await makeTemplate("cold", id);

  const [warm, cold] = await Promise.all([Sandbox.create("warm"), Sandbox.create("cold")]);
  await warm.files.write("/end", "");
  await eventually(() => warm.files.exists("/ends"));
  await eventually(async () => (await cold.files.read("/ends")) === "ended\nended\n");
  for (const sandbox of [warm, cold]) {
    // The node would have noticed the workload's end by then.
    await sh(sandbox, "sleep 1");
    await serveHello(sandbox);
    expect(await visit(sandbox.getHost(8000))).toEqual({ status: 200, body: "hello" });
    expect(await sandbox.getInfo()).toMatchObject({
      state: "running",
      lifecycle: { onTimeout: "kill" },
    });
    const { network } = (await node.get(sandbox.sandboxId)).spec;
    expect(network).toMatchObject({ allowHostPorts: [], allowNets: [] });
  }
});
