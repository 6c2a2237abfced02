import { once } from "node:events";
import { readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { afterAll, expect, onTestFinished, test } from "vitest";
import { S3 } from "../../src/bucket/s3.js";
import { Etcd } from "../../src/fleet/etcd.js";
import {
  EventType,
  InstanceState,
  SnapshotOrigin,
  SnapshotTier,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { run } from "../../src/host/programs.js";
import { cliFor, launch } from "../cli/cli.js";
import { armKillSwitch } from "../support/crash.js";
import { eventually, key, refusal } from "../support/driver.js";
import { IS_FULL } from "../support/extent.js";
import { nodeForTest } from "../support/fixtures.js";
import { startEtcd } from "../support/fleet.js";
import { editJournal, recordOf } from "../support/journal.js";
import { runtimesThat } from "../support/matrix.js";
import { startNode, type TestNode } from "../support/node.js";
import { memoryOf } from "../support/rot.js";
import { onEachRuntime } from "../support/runtimes.js";
import { freePort, startS3 } from "../support/s3.js";
import { livesOf, runSession } from "../support/session.js";

const s3 = await startS3();
afterAll(() => s3.close());

/** Runs work while the bucket refuses connections. */
async function whileDown(work: () => Promise<void>) {
  const table = `inet s3_${s3.port}`;
  const rule = `add table ${table}; add chain ${table} out { type filter hook output priority 0; }; add rule ${table} out tcp dport ${s3.port} reject with tcp reset`;
  await run("nft", [rule]);
  await work().finally(() => run("nft", [`delete table ${table}`]));
}

async function untilDegraded(node: TestNode, id: string, text: string) {
  const events = await node.events(id, ({ message }) => message.includes(text));
  expect(events.at(-1).type).toBe(EventType.DEGRADATION);
}

let made = 0;
function newStore(settings = {}) {
  const url = `s3://sessions/test/${made++}`;
  const settingsWith = (...args: string[]) => ({
    ...settings,
    env: s3.env,
    args: ["--store", url, ...args],
  });
  const keyOf = ({ dataDir }) => ["--store-key-file", join(dataDir, "store-key")];
  const objects = new S3(url, s3.env);
  async function remove(prefix: string) {
    const { signal } = new AbortController();
    for await (const name of objects.list(prefix, signal)) await objects.delete(name, signal);
  }
  return { url, settingsWith, keyOf, remove };
}

onEachRuntime(({ settings, can }) => {
  test("a new node with only the bucket and the key recovers every session", async () => {
    const { url, settingsWith, keyOf } = newStore(settings);
    const old = await nodeForTest(settingsWith());
    const here = cliFor(old.socket);
    await launch(["secret", "set", "KEY", "--domain", "api.test"], here).finish("a-hidden-value");
    const token = await here.barista("key", "create", "ci", "--project", "default");
    if (can.mounts) await here.barista("volume", "create", "data", "--size-mib", "16");
    const mounts = can.mounts ? [{ source: { case: "volume", value: "data" }, path: "/data" }] : [];
    const running = await runSession(
      old,
      { labels: { mark: "in-plain-sight" } },
      { policy: { name: "ran" } },
    );
    const lives = await livesOf(old, running);
    await here.barista("template", "create", "base", running);
    const { instanceId: paused } = await old.fork("base", { mounts });
    const { instanceId: stopped } = await old.fork("base");
    await old.sh(paused, "mkdir -p /data; echo before >/data/file; echo before >/file");
    await old.snapshot(paused, "early");
    await old.sh(paused, "echo after >/file");
    await Promise.all([old.pause(paused), old.stop(stopped)]);
    await old.until(paused, ({ backup }) => backup.isCurrent && backup.snapshotIds.length === 1);
    expect(await here.barista("get", paused)).toMatch(/in the bucket +all of it/);
    await here.barista("backup", "ran", stopped);
    expect(await old.get("ran")).toMatchObject({
      state: InstanceState.RUNNING,
      backup: { isCurrent: false },
    });
    await eventually(async () =>
      [...(await s3.sizesIn(url)).keys()].some((it) => it.startsWith("heads/template")),
    );
    await old.kill("SIGKILL");

    await expect(startNode(settingsWith())).rejects.toThrow("written under another key");
    const node = await nodeForTest(settingsWith(...keyOf(old)));
    const there = cliFor(node.socket);
    expect(await refusal(node.resume("ran"))).toMatchObject({ reason: "INSTANCE_HELD" });
    await there.barista("recover", "ran");
    await Promise.all([paused, "ran"].map((id) => node.resume(id, { requireMemory: true })));
    const { instanceId: fork } = await node.fork("base", { requireMemory: true });
    for (const id of [paused, running, fork]) expect(await livesOf(node, id)).toEqual(lives);
    expect(await node.sh(paused, "cat /data/file /file")).toBe("before\nafter");
    await there.barista("rollback", paused, "early", "--require-memory");
    expect(await node.sh(paused, "cat /file")).toBe("before");
    await there.barista("cp", `${stopped}:/log`, join(node.dir, "log"));
    expect(readFileSync(join(node.dir, "log"), "utf8")).toContain(lives[0]);
    const asKey = await launch(["secret", "ls"], {
      env: { ...there.env, BARISTA_TOKEN: token },
    }).finish();
    expect(asKey.stdout).toContain("KEY");
    expect(readFileSync(join(node.dataDir, "secret-key"))).toEqual(
      readFileSync(join(old.dataDir, "secret-key")),
    );

    await old.launch();
    await expect(old.api.backUpInstance({ instanceId: running })).rejects.toThrow(
      "has been taken over",
    );
    await old.kill();
    await expect(old.launch(settingsWith("--store-takeover"))).rejects.toThrow("new --data-dir");
  });
}, runtimesThat("capsuleExport"));

test("a long sleeper leaves the disk and comes back, and a running session is backed up on a schedule", async () => {
  const { url, settingsWith } = newStore();
  const node = await nodeForTest(settingsWith());
  const id = await runSession(node);
  const lives = await livesOf(node, id);
  await node.snapshot(id, "kept");
  node.settings = settingsWith("--offload-after", "1s", "--backup-every", "2s");
  await armKillSwitch(node);
  const backups = async () =>
    (await node.snapshots(id)).filter(({ origin }) => origin === SnapshotOrigin.BACKUP);
  const [first] = await eventually(async () => (await backups()).length > 0 && backups());
  await node.until(
    id,
    ({ backup }) =>
      backup.snapshotIds.length === 2 && !backup.snapshotIds.includes(first.snapshotId),
  );
  expect(await backups()).toHaveLength(1);

  writeFileSync(join(node.dir, "kill-switch"), "before offload delete-files");
  const died = once(node.process, "exit");
  await node.done(node.api.pauseInstance({ instanceId: id, queueTimeoutMs: 60_000, ...key() }));
  await died;
  await expect(node.launch({})).rejects.toThrow(`only in ${url}`);
  await node.launch(settingsWith());
  await eventually(() =>
    ["instances", "snapshots"].every((it) => readdirSync(join(node.dataDir, it)).length === 0),
  );
  expect((await node.snapshots(id)).map(({ tier }) => tier)).toEqual(
    Array(3).fill(SnapshotTier.OBJECT_STORE),
  );
  expect(await node.gc()).toMatchObject({ degraded: "" });
  expect(await node.resume(id, { requireMemory: true })).toMatchObject({ degraded: "" });
  expect(await livesOf(node, id)).toEqual(lives);
  expect(
    await livesOf(node, (await node.fork("kept", { requireMemory: true })).instanceId),
  ).toEqual(lives);

  await node.destroyAll();
  await eventually(
    async () => ![...(await s3.sizesIn(url)).keys()].some((it) => it.startsWith("heads/0")),
  );
  await node.gc();
  expect(
    [...(await s3.sizesIn(url)).keys()].filter((it) => /^(objects|hints|claims)/.test(it)),
  ).toEqual([]);
});

test("while the bucket is down, local work goes on, and uploads catch up", async () => {
  const node = await nodeForTest(newStore().settingsWith());
  const id = await runSession(node);
  await whileDown(async () => {
    await node.pause(id);
    await node.restart();
    await node.resume(id, { requireMemory: true });
    await node.pause(id);
    expect((await node.until(id, ({ backup }) => !!backup.failure)).backup).toMatchObject({
      isCurrent: false,
    });
    expect(await refusal(node.api.backUpInstance({ instanceId: id }))).toMatchObject({
      reason: "OBJECT_STORE_UNAVAILABLE",
    });
  });
  expect((await node.until(id, ({ backup }) => backup.isCurrent)).backup.failure).toBe("");
});

test("a node that is killed at every step of an upload and of a collection loses nothing that it has called safe", async () => {
  const { settingsWith, keyOf } = newStore();
  const node = await nodeForTest(settingsWith());
  await armKillSwitch(node);
  const id = await runSession(node);
  const lives = await livesOf(node, id);
  const uploading = [
    "PUT objects",
    "PUT hints",
    "PUT claims",
    "PUT heads",
    "DELETE claims",
    "DELETE heads",
  ];
  const collecting = ["PUT marks", "DELETE objects", "DELETE hints"];
  for (const step of [...uploading, ...collecting]) {
    for (const when of IS_FULL ? ["before", "after"] : ["after"]) {
      const died = once(node.process, "exit");
      const arm = () => writeFileSync(join(node.dir, "kill-switch"), `${when} ${step}`);
      // No upload of the node's own may take the step before the pause has ended, or before it is armed.
      await whileDown(async () => {
        await node.pause(id);
        if (uploading.includes(step)) arm();
      });
      await node.api.backUpInstance({ instanceId: id }).catch(() => {});
      if (collecting.includes(step)) {
        arm();
        await expect(node.gc(), step).rejects.toThrow();
      }
      await died;
      await node.launch();
      expect((await node.api.backUpInstance({ instanceId: id })).backup.isCurrent).toBe(true);
      await node.resume(id, { requireMemory: true });
    }
  }
  await node.sh(id, "echo last >/file");
  await node.pause(id);
  await node.api.backUpInstance({ instanceId: id });
  await node.gc();
  await node.kill("SIGKILL");
  const other = await nodeForTest(settingsWith(...keyOf(node)));
  await other.resume(id, { requireMemory: true });
  expect([await livesOf(other, id), await other.sh(id, "cat /file")]).toEqual([lives, "last"]);
});

test("a recovery goes on from a rollback's target, has a volume as others left it, and is not held up by damage", async () => {
  const { url, settingsWith, keyOf } = newStore();
  const old = await nodeForTest(settingsWith());
  const { barista } = cliFor(old.socket);
  const backUp = async (instanceId: string) =>
    (await old.api.backUpInstance({ instanceId })).backup;
  await barista("volume", "create", "data", "--size-mib", "16");
  const mounts = [{ source: { case: "volume", value: "data" }, path: "/data" }];
  const id = await runSession(old);

  // Without its bucket, the node uploads nothing before the damage is done.
  await old.restart("SIGTERM", {});
  await barista("template", "create", "bad", id);
  const [damaged] = readdirSync(join(old.dataDir, "snapshots"));
  await old.sh(id, "echo early >/file");
  const early = await old.snapshot(id, "early");
  await barista("template", "create", "good", "early");
  const bad = await old.snapshot(id);
  await old.gc();
  for (const it of [damaged, bad]) rmSync(memoryOf(old, it), { recursive: true });
  const filesOfEarly = () =>
    readdirSync(join(old.dataDir, "snapshots", early), { recursive: true });
  const compacted = filesOfEarly();
  expect(compacted.some((it) => it.endsWith(".recipe"))).toBe(true);
  await old.restart();
  await old.sh(id, "echo late >/file");
  const { snapshotIds } = await backUp(id);
  expect([snapshotIds.includes(early), snapshotIds.includes(bad)]).toEqual([true, false]);
  await untilDegraded(old, id, `snapshot ${bad} is damaged`);
  await eventually(async () =>
    [...(await s3.sizesIn(url)).keys()].some((it) => it.startsWith("heads/template")),
  );
  expect(filesOfEarly()).toEqual(compacted);

  const { instanceId: user } = await old.fork("good", { mounts });
  await old.stop(user);
  await backUp(user);
  const { instanceId: writer } = await old.fork("good", { mounts });
  expect((await old.get(user)).backup.isCurrent).toBe(false);
  await old.sh(writer, "echo later >/data/file");
  await old.destroy(writer);
  await old.until(user, ({ backup }) => backup.isCurrent);

  await old.resumeSnapshot(early, { fromAnyState: true, queueTimeoutMs: 60_000 });
  const { createdAt } = (await old.snapshots(id)).find((it) => it.snapshotId === early);
  await old.until(id, ({ backup }) => isDeepStrictEqual(backup.takenAt, createdAt));
  await old.kill("SIGKILL");

  const node = await nodeForTest(settingsWith(...keyOf(old)));
  await cliFor(node.socket).barista("recover", id);
  await Promise.all([node.resume(id, { requireMemory: true }), node.start(user)]);
  expect([await node.sh(id, "cat /file"), await node.sh(user, "cat /data/file")]).toEqual([
    "early",
    "later",
  ]);
});

test("a sleeper outlasts a lost object and a bucket that is down, and the node a bucket that is emptied", async () => {
  const { settingsWith, remove } = newStore();
  const node = await nodeForTest(settingsWith());
  const [stopped, paused] = await Promise.all([runSession(node), runSession(node)]);
  const ids = [stopped, paused];
  const lives = await livesOf(node, paused);
  const [first, second] = [await node.snapshot(stopped), await node.snapshot(stopped)];
  await node.stop(stopped);
  await node.pause(paused);
  for (const instanceId of ids) await node.api.backUpInstance({ instanceId });
  const { stopReason } = await node.get(stopped);

  await remove("objects/");
  await node.restart("SIGTERM", settingsWith("--offload-after", "1s"));
  for (const id of ids) {
    await untilDegraded(node, id, "so it is uploaded again");
    await node.until(id, ({ backup }) => backup.isOffloaded);
  }
  // A damaged row of an instance that the bucket has does not keep the node from starting.
  let record: unknown;
  const setRecord = (db, bytes) =>
    db.prepare("UPDATE instances SET record = ? WHERE id = ?").run(bytes, paused);
  await editJournal(node, (db) => {
    record = db.prepare("SELECT record FROM instances WHERE id = ?").pluck().get(paused);
    setRecord(db, Buffer.of(255));
  });
  await editJournal(node, (db) => setRecord(db, record));

  const queueTimeoutMs = 60_000;
  await whileDown(async () => {
    const starting = node.api.startInstance({ instanceId: stopped, queueTimeoutMs, ...key() });
    await Promise.all(
      [node.done(starting), node.destroy(paused, { keepSnapshots: true })].map((it) =>
        expect(it).rejects.toThrow("cannot be used"),
      ),
    );
    await node.deleteSnapshot(first);
  });
  expect(await node.get(stopped)).toMatchObject({ state: InstanceState.STOPPED, stopReason });
  await node.resume(paused, { requireMemory: true });
  expect(await livesOf(node, paused)).toEqual(lives);

  await node.kill();
  await remove("");
  await node.launch();
  await untilDegraded(node, "", `had the only copy of instance ${stopped}`);
  expect((await node.get(stopped)).backup).toMatchObject({ isCurrent: false, snapshotIds: [] });
  await node.destroy(stopped, { keepSnapshots: true });
  await node.deleteSnapshot(second);
  expect(recordOf(node, stopped).isOffloaded).toBe(false);
});

test("a node whose bucket was taken over cannot join the fleet that has grown from it", async () => {
  const { settingsWith, keyOf } = newStore();
  const etcds = await Promise.all([startEtcd("127.0.0.1"), startEtcd("127.0.0.1")]);
  onTestFinished(async () => void (await Promise.all(etcds.map((it) => it.close()))));
  const lone = await nodeForTest(settingsWith());
  const inFleet = (n: number) =>
    settingsWith(...etcds[n].args, "--advertise", `127.0.0.1:${freePort()}`, ...keyOf(lone));
  await lone.kill();
  const member = await startNode(settingsWith(...keyOf(lone)));
  onTestFinished(() => member.kill().then(() => rmSync(member.dir, { recursive: true })));
  await member.restart("SIGTERM", inFleet(0));
  await expect(lone.launch(inFleet(0))).rejects.toThrow("out of date");

  // One that starts while the bucket is away finds out later, with the new etcd or with its old one.
  await member.kill();
  const heir = await nodeForTest(settingsWith("--store-takeover", ...keyOf(lone)));
  await heir.restart("SIGTERM", inFleet(1));
  for (const etcd of [1, 0]) {
    member.log = "";
    await whileDown(async () => void (await member.launch(inFleet(etcd))));
    await eventually(() => !member.isUp && member.log.includes("out of date"));
  }
  expect((await heir.api.listNodes({})).nodes).toHaveLength(1);
});

test("a new node on an emptied etcd takes the fleet's keys and secrets from the bucket", async () => {
  const { url, settingsWith, keyOf } = newStore();
  const etcds = await Promise.all([startEtcd("127.0.0.1"), startEtcd("127.0.0.1")]);
  onTestFinished(async () => void (await Promise.all(etcds.map((it) => it.close()))));
  const [before, emptied] = etcds.map(({ args }) => [
    ...args,
    "--advertise",
    `127.0.0.1:${freePort()}`,
  ]);
  const old = await nodeForTest(settingsWith(...before));
  const rowHeads = async () =>
    [...(await s3.sizesIn(url)).keys()].filter((it) => it.startsWith("heads/projects/")).join();
  const without = await eventually(rowHeads);
  await launch(["secret", "set", "KEY", "--domain", "api.test"], cliFor(old.socket)).finish(
    "value",
  );
  await eventually(async () => (await rowHeads()) !== without);

  await expect(startNode(settingsWith(...emptied))).rejects.toThrow("written under another key");
  const node = await nodeForTest(settingsWith(...emptied, ...keyOf(old)));
  for (const name of ["secret-key", "token", "egress-authority.pem"])
    expect(readFileSync(join(node.dataDir, name))).toEqual(readFileSync(join(old.dataDir, name)));
  expect(await cliFor(node.socket).barista("secret", "ls")).toContain("KEY");
  // The key that was refused has not been left in etcd.
  const etcd = new Etcd(etcds[1].options, "");
  expect(
    (await etcd.range("barista/", 100)).filter(({ key }) => key.endsWith("/store-key")),
  ).toEqual([]);
  etcd.close();
});
