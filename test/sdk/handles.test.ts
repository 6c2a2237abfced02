import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { afterAll, afterEach, expect, test } from "vitest";
import {
  Barista,
  BaristaError,
  Code,
  ErrorReason,
  InstanceState,
  OperationState,
} from "../../src/sdk/index.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";

const node = await nodeForFile();
const image = await busyboxImage();
const barista = new Barista({ node: node.socket });

afterEach(() => node.destroyAll());
afterAll(() => barista.close());

test("leaving a block ends what it made, and leaves what it only found", async () => {
  const box = await barista.run(image, { name: "box", memMib: 128 });
  const found = await box.spawnDetached("sleep 999");
  {
    await using same = await barista.connect("box");
    await using _fork = await same.fork();
    await using _attached = await same.attach(found);
    await using _started = await same.spawn("sleep 999");
    await using _lease = await same.keepAwake();
    await using gone = await barista.create(image);
    await gone.destroy();
  }
  expect(await barista.list()).toMatchObject([{ spec: { instanceId: box.id }, leases: [] }]);
  const [kept, killed] = await box.processes();
  expect(kept.exit).toBeUndefined();
  expect(await (await box.attach(killed.processId)).wait()).toMatchObject({ code: 137 });
});

test("every call takes a signal, and fails with a BaristaError", async () => {
  const box = await barista.run(image, { memMib: 128 });
  const command = await box.spawn("sleep 999");
  const lease = await box.keepAwake();
  const { files } = box;
  const stop = { signal: AbortSignal.abort(new Error("Enough.")) };
  const calls = [
    ...["info", "stats", "diskUsage", "drain", "images", "collectGarbage"].map(
      (name) => () => barista[name](stop),
    ),
    ...["list", "snapshots", "templates", "events"].map((name) => () => barista[name](stop)),
    ...["pull", "removeImage", "create", "run", "runFrom", "connect", "deleteSnapshot"].map(
      (name) => () => barista[name]("app", stop),
    ),
    ...["get", "update", "keepAwake", "start", "stop", "pause", "resume", "checkpoint"].map(
      (name) => () => box[name](stop),
    ),
    ...["createSnapshot", "fork", "snapshots", "destroy", "waitUntilReady", "processes"].map(
      (name) => () => box[name](stop),
    ),
    ...["keepAwakeFor", "endpoint", "forkMany"].map((name) => () => box[name](2, stop)),
    ...["exec", "spawn", "spawnDetached"].map((name) => () => box[name]("true", stop)),
    ...["stat", "readFile", "describe", "mkdir", "remove", "watch"].map(
      (name) => () => files[name]("/tmp", stop),
    ),
    ...["writeFile", "symlink", "move", "upload", "download"].map(
      (name) => () => files[name]("/etc", "/b", stop),
    ),
    () => barista.createTemplate("a", "b", stop),
    () => barista.deleteTemplate("a", stop),
    () => box.rollback("a", stop),
    () => barista.forkSnapshot("warm", 2, stop),
    () => barista.operation(box.id, stop),
    () => box.wakeAt(null, stop),
    () => box.events(stop),
    () => box.logs(stop).next(),
    () => box.attach(command.id, stop),
    () => box.kill(command.id, "TERM", stop),
    () => files.list("/", stop).next(),
    () => text(files.createReadStream("/etc/passwd", stop)),
    () => command.kill("TERM", stop),
    () => command.wait(stop),
    () => lease.release(stop),
  ];
  for (const [n, call] of calls.entries()) {
    const error = await call().catch((caught) => caught);
    expect(error, `${n}: ${call}`).toBeInstanceOf(BaristaError);
    expect(error, `${n}: ${call}`).toMatchObject({ code: Code.Canceled, message: "Enough." });
  }
  expect(await barista.list()).toMatchObject([{ state: InstanceState.RUNNING }]);
  expect((await box.processes()).map(({ exit }) => exit)).toEqual([undefined]);
  await command.detach();
});

test("a lease renews itself, a terminal lets the instance sleep, and only its user wakes it", async () => {
  const box = await barista.run(image, { memMib: 128, wakeOnUse: true });
  const terminal = { rows: 7, cols: 33 };
  const shell = await box.spawn("read line; stty size", { terminal, letsSleep: true });
  const lease = await box.keepAwake({ seconds: 3 });
  const [first] = (await box.get()).leases;
  await node.until(box.id, ({ leases }) => leases[0]?.expiresAt.seconds > first.expiresAt.seconds);
  await lease.release();
  await box.update({ ttlSeconds: 1 });

  await node.untilState(box.id, InstanceState.PAUSED);
  await box.update({ ttlSeconds: 0 });
  await setTimeout(300);
  expect((await box.get()).state).toBe(InstanceState.PAUSED);
  shell.stdin.write("go\n");
  expect(await text(shell.stdout)).toBe("go\r\n7 33\r\n");
  await box.pause();
  expect(await (await box.attach(shell.id)).wait()).toMatchObject({ code: 0 });
});

test("a call does not fail because the instance has just gone to sleep, or woken", async () => {
  const preSnapshotCmd = "[ -e /tmp/once ] || { touch /tmp/once; sleep 0.5; }";
  const box = await barista.run(image, { memMib: 128, preSnapshotCmd });
  const pausing = node.pause(box.id);
  await node.until(box.id, ({ state }) => state !== InstanceState.RUNNING);
  const nothing = { opId: "", instanceId: box.id, state: OperationState.DONE };
  expect(await box.pause()).toMatchObject(nothing);
  await pausing;
  const refusal = { code: Code.FailedPrecondition, state: InstanceState.PAUSED };
  await expect(box.pause({ diskOnly: true })).rejects.toMatchObject(refusal);

  const { snapshotId } = await box.checkpoint({ idempotencyKey: "one" });
  const resumes = await Promise.all([box.resume(), box.resume()]);
  expect(resumes.filter(({ opId }) => opId)).toHaveLength(1);
  expect(await box.checkpoint({ idempotencyKey: "one" })).toMatchObject({ snapshotId });
  await expect(box.resume({ snapshot: snapshotId })).rejects.toMatchObject({
    state: InstanceState.RUNNING,
  });

  await box.pause();
  await box.stop({ graceSeconds: 0 });
  expect(await box.get()).toMatchObject({ state: InstanceState.STOPPED });
  await expect(box.resume()).rejects.toThrow("Start it first");
  await Promise.all([box.destroy(), box[Symbol.asyncDispose]()]);
});

test("a run that never gets ready says why, and keeps the instance", async () => {
  const options = { name: "slow", memMib: 128, readyCmd: "false", readyTimeoutMs: 50 };
  const error = await barista.run(image, options).catch((caught) => caught);
  expect(JSON.parse(JSON.stringify(error))).toMatchObject({
    reason: "ERROR_REASON_READY_TIMEOUT",
    code: "DeadlineExceeded",
    message: expect.stringContaining("barista destroy"),
  });
  const box = await barista.connect("slow");
  await expect(box.waitUntilReady(options)).rejects.toMatchObject({
    reason: ErrorReason.READY_TIMEOUT,
  });
  expect(JSON.parse(JSON.stringify(await box.get()))).toMatchObject({
    resources: { memMib: "128" },
  });

  const forks = await box.forkMany(2, { name: "try" });
  const names = await Promise.all(forks.map(async (fork) => (await fork.get()).policy.name));
  expect(names).toEqual(["try-1", "try-2"]);
});
