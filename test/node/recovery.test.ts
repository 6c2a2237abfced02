import { execFileSync } from "node:child_process";
import {
  copyFileSync,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  renameSync,
} from "node:fs";
import { join } from "node:path";
import { fromBinary, toBinary } from "@bufbuild/protobuf";
import { ulid } from "ulid";
import { afterEach, expect, test } from "vitest";
import { InstanceRecordSchema } from "../../src/gen/barista/journal/v1/journal_pb.js";
import {
  ErrorReason,
  EventType,
  InstanceState,
  OperationState,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { makeImage } from "../../src/images/make-image.js";
import { eventually, key, refusal } from "../support/driver.js";
import { nodeForFile, nodeForTest } from "../support/fixtures.js";
import { GATED_CAPTURE, openGate } from "../support/gate.js";
import { markedBundle } from "../support/guest-bundle.js";
import { heldFor } from "../support/host.js";
import { addBusybox } from "../support/images.js";
import { editJournal } from "../support/journal.js";
import { livesOf, runSession, SESSION } from "../support/session.js";

const node = await nodeForFile();
const inData = (...names: string[]) => join(node.dataDir, ...names);
const stateOf = async (id: string) => InstanceState[(await node.get(id)).state];

afterEach(() => node.destroyAll());

test("an instance whose create failed is started once its image is there", async () => {
  const [draft, layout] = [join(node.dir, "draft"), join(node.dir, "layout")];
  await makeImage(draft, "latest", addBusybox, { env: { PATH: "/bin", LATE: "yes" } });
  const [{ digest }] = JSON.parse(readFileSync(join(draft, "index.json"), "utf8")).manifests;
  const instanceId = ulid();
  const template = { oci: { image: `oci:${layout}:latest`, digest } };
  await node.settle(
    node.api.createInstance({ spec: { instanceId, template, ...SESSION }, ...key() }),
  );

  const { error, opId } = await node.settle(node.api.startInstance({ instanceId, ...key() }));
  expect(error.reason).toBe(ErrorReason.TEMPLATE_NOT_FOUND);
  expect(await node.get(instanceId)).toMatchObject({
    state: InstanceState.FAILED,
    failedOpId: opId,
  });
  expect((await refusal(node.resume(instanceId))).message).toContain("Start it again");

  renameSync(draft, layout);
  await node.start(instanceId);
  expect((await node.get(instanceId)).failedOpId).toBe("");
  expect(await node.sh(instanceId, "echo $LATE")).toBe("yes");
});

test("an instance that has broken its own boot is stopped, and rolled back to before that", async () => {
  const id = await runSession(node);
  const lives = await livesOf(node, id);
  const snapshotId = await node.snapshot(id);
  await node.sh(id, "rm /bin/sh");
  await node.stop(id, 0);
  await expect(node.start(id)).rejects.toThrow("could not be started");
  expect(await stateOf(id)).toBe("FAILED");
  expect((await refusal(node.resumeSnapshot(snapshotId))).message).toContain("Stop it first");

  await node.stop(id, 0);
  await node.resumeSnapshot(snapshotId, { requireMemory: true });
  expect(await livesOf(node, id)).toEqual(lives);
});

test("a sweep removes this node's orphans, and nothing that is in use or another node's", async () => {
  const other = await nodeForTest();
  const [orphan, running, paused] = await Promise.all([1, 2, 3].map(() => runSession(node)));
  const { address } = (await node.get(orphan)).network;
  const orphanSnapshot = await node.snapshot(orphan);
  const theirs = await runSession(other);
  const lives = () =>
    Promise.all([livesOf(node, running), livesOf(node, paused), livesOf(other, theirs)]);
  const before = await lives();
  await node.pause(paused);
  const foreign = ["instances", "snapshots"].map((folder) => inData(folder, "lost+found"));
  for (const path of foreign) mkdirSync(path);

  await editJournal(node, (db) => {
    const row = db.prepare("SELECT record FROM instances WHERE id = ?").pluck().get(orphan);
    const record = fromBinary(InstanceRecordSchema, row);
    record.instance.state = InstanceState.DESTROYED;
    const update = db.prepare("UPDATE instances SET state = ?, record = ? WHERE id = ?");
    update.run(record.instance.state, toBinary(InstanceRecordSchema, record), orphan);
    db.prepare("DELETE FROM snapshots WHERE instance_id = ?").run(orphan);
  });
  // Snapshots are swept last.
  await eventually(() => !existsSync(inData("snapshots", orphanSnapshot)));
  expect(heldFor(orphan, address)).toEqual([]);
  expect(existsSync(inData("instances", orphan))).toBe(false);
  expect(foreign.map(existsSync)).toEqual([true, true]);
  await node.resume(paused, { requireMemory: true });
  expect(await lives()).toEqual(before);
});

test("an old copy of the journal costs no disk and no snapshot that came after it", async () => {
  const own = await nodeForTest();
  const journal = join(own.dataDir, "journal.db");
  const swapJournal = async (keepAs: string, from = keepAs) => {
    await own.kill();
    copyFileSync(journal, `${journal}.${keepAs}`);
    copyFileSync(`${journal}.${from}`, journal);
    await own.launch();
  };
  await swapJournal("old");
  const id = await runSession(own);
  const lives = await livesOf(own, id);
  const { snapshotId } = await own.pause(id);

  await swapJournal("new", "old");
  await eventually(() => own.log.includes(`knows nothing of the disk of instance ${id}`));
  expect(own.log).toContain(`knows nothing of the snapshot ${snapshotId}`);
  await swapJournal("old", "new");
  await own.resume(id, { requireMemory: true });
  expect(await livesOf(own, id)).toEqual(lives);
});

test("a start does not put an empty disk in the place of a missing one", async () => {
  const id = await runSession(node);
  const lives = await livesOf(node, id);
  await node.stop(id);
  const disk = inData("instances", id, "disk.img");
  renameSync(disk, `${disk}.away`);
  await expect(node.start(id)).rejects.toThrow(/disk.img, is missing/);
  renameSync(`${disk}.away`, disk);
  await node.start(id);
  expect(await livesOf(node, id)).toEqual([...lives, expect.any(String)]);
});

test("what a drain paused is resumed at the next start, with its memory, and nothing else is", async () => {
  const [drained, paused] = await Promise.all([1, 2].map(() => runSession(node)));
  const gated = await runSession(node, { hooks: GATED_CAPTURE });
  const { address } = (await node.get(gated)).network;
  const lives = () => Promise.all([drained, gated].map((id) => livesOf(node, id)));
  const before = await lives();
  await node.pause(paused);

  const drain = node.api.drainNode({});
  await node.untilState(gated, InstanceState.PAUSING);
  expect((await refusal(node.resume(paused))).message).toContain("being drained");
  await openGate(address);
  const done = { kind: "pause", state: OperationState.DONE };
  expect((await drain).operations).toMatchObject([done, done]);
  expect([drained, gated].flatMap((id) => heldFor(id))).toEqual([]);

  await node.restart();
  expect(await lives()).toEqual(before);
  expect(await stateOf(paused)).toBe("PAUSED");

  // The drain's mark is spent, so a pause that a client asks for lasts.
  await node.pause(drained);
  await node.restart();
  await node.resume(drained, { requireMemory: true });
});

test("memory is restored with the bundle that it was saved under, which goes once nothing needs it", async () => {
  const upgraded = await nodeForTest();
  const current = async () => (await upgraded.api.getNodeInfo({})).runtimes[0].version;
  const bundles = () =>
    readdirSync(join(upgraded.dataDir, "bundles")).filter((name) => /^\w{64}$/.test(name));
  const id = await runSession(upgraded);
  const mark = () => upgraded.sh(id, "cat /tmp/bundle 2>/dev/null || echo old");
  const lives = await livesOf(upgraded, id);
  await upgraded.pause(id);
  const old = await current();

  upgraded.settings = { args: ["--guest-bundle", await markedBundle("new")] };
  await upgraded.restart();
  expect(await current()).not.toBe(old);
  expect((await upgraded.resume(id, { requireMemory: true })).degraded).toBe("");
  expect([await livesOf(upgraded, id), await mark()]).toEqual([lives, "old"]);
  const snapshotId = await upgraded.snapshot(id);

  await upgraded.stop(id, 0);
  await upgraded.start(id);
  expect(await mark()).toBe("new");

  // Now the snapshot alone needs the old bundle, and the state that it displaces has the new one.
  await upgraded.pause(id);
  await upgraded.restart();
  const rollback = await upgraded.resumeSnapshot(snapshotId, { requireMemory: true });
  expect([await livesOf(upgraded, id), await mark()]).toEqual([lives, "old"]);
  await upgraded.stop(id, 0);
  await upgraded.resumeSnapshot(rollback.snapshotId, { requireMemory: true });
  expect(await mark()).toBe("new");

  for (const snapshot of await upgraded.snapshots(id)) {
    await upgraded.deleteSnapshot(snapshot.snapshotId);
  }
  await upgraded.restart();
  expect(bundles()).toEqual([await current()]);
});

test("the firewall's tables come back after another program has deleted them", async () => {
  const nft = (...args: string[]) => execFileSync("nft", args, { encoding: "utf8" });
  const { nodeId } = await node.api.getNodeInfo({});
  await runSession(node, { network: { allowHostPorts: [4321] } });
  // No other program can delete the latch.
  const deletable = new RegExp(`table \\w+ barista_${nodeId}(?!_latch)\\w*`, "g");
  const tables = nft("list", "tables").match(deletable);
  const rules = () => tables.map((table) => nft(`list ${table}`));
  const before = rules();
  expect(before.join()).toContain("4321");

  nft(tables.map((table) => `delete ${table}`).join("; "));
  await node.events("", (it) => it.type === EventType.DEGRADATION && /firewall/.test(it.message));
  // A check that was under way restores only the tables that it had yet to ask about.
  await eventually(() => nft("list", "tables").match(deletable)?.length === tables.length);
  expect(rules()).toEqual(before);
});
