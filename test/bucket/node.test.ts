import { once } from "node:events";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterAll, expect, test } from "vitest";
import {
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
import { runtimesThat } from "../support/matrix.js";
import { startNode } from "../support/node.js";
import { onEachRuntime } from "../support/runtimes.js";
import { startS3 } from "../support/s3.js";
import { livesOf, runSession } from "../support/session.js";

const s3 = await startS3();
afterAll(() => s3.close());

let made = 0;
function newStore(settings = {}) {
  const url = `s3://sessions/test/${made++}`;
  const settingsWith = (...args: string[]) => ({
    ...settings,
    env: s3.env,
    args: ["--store", url, ...args],
  });
  const keyOf = ({ dataDir }) => ["--store-key-file", join(dataDir, "store-key")];
  return { url, settingsWith, keyOf };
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
  });
}, runtimesThat("capsuleExport"));

test("a long sleeper leaves the disk and comes back, and a running session is backed up on a schedule", async () => {
  const { url, settingsWith } = newStore();
  const node = await nodeForTest(settingsWith("--offload-after", "1s", "--backup-every", "2s"));
  await armKillSwitch(node);
  const id = await runSession(node);
  const lives = await livesOf(node, id);
  await node.snapshot(id, "kept");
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
  const table = `inet s3_${s3.port}`;
  const rule = `add table ${table}; add chain ${table} out { type filter hook output priority 0; }; add rule ${table} out tcp dport ${s3.port} reject with tcp reset`;
  await run("nft", [rule]);
  try {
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
  } finally {
    await run("nft", [`delete table ${table}`]);
  }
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
      if (uploading.includes(step)) arm();
      await node.pause(id);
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
