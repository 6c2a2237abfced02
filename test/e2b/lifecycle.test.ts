import { truncate } from "node:fs/promises";
import { join } from "node:path";
import { Sandbox } from "e2b";
import { afterEach, expect, onTestFinished, test } from "vitest";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { eventually } from "../support/driver.js";
import { outsideHost } from "../support/outside-host.js";
import { hasChecksums } from "../support/rot.js";
import { allPages, e2bNode, failure, serveHello, sh, untilState } from "./support.js";

const { node, visit } = await e2bNode();
afterEach(() => node.destroyAll());

const HOUR_MS = 3_600_000;

/** Checks the end against the times around the call, and not against how long that took. */
async function expectTimeout(timeoutMs: number, call: () => Promise<Sandbox>) {
  const before = Date.now();
  const sandbox = await call();
  const after = Date.now();
  const setAt = (await sandbox.getInfo()).endAt.getTime() - timeoutMs;
  expect(setAt).toBeGreaterThanOrEqual(before);
  expect(setAt).toBeLessThanOrEqual(after);
  return sandbox;
}

test("a sandbox is created, described, measured and killed", async () => {
  const metadata = { owner: "ann" };
  const sandbox = await expectTimeout(300_000, () => Sandbox.create({ metadata }));
  const { sandboxId } = sandbox;
  expect(await sandbox.isRunning()).toBe(true);
  expect(await sandbox.getInfo()).toMatchObject({
    sandboxId,
    templateId: "base",
    state: "running",
    metadata,
    memoryMB: 1024,
    allowInternetAccess: true,
    lifecycle: { onTimeout: "kill", autoResume: false },
  });
  const [sample] = await sandbox.getMetrics();
  expect(sample).toMatchObject({ memTotal: 2 ** 30, diskTotal: 10 * 2 ** 30 });
  expect(sample.memUsed).toBeGreaterThan(0);
  expect(await sandbox.getMetrics({ end: new Date(1000) })).toEqual([]);

  const waiting = await sandbox.commands.run("sleep 1000", { background: true });
  expect(await sandbox.kill()).toBe(true);
  expect(await failure(waiting.wait())).toMatch(/^SandboxNotRunningError/);
  expect(await sandbox.kill()).toBe(false);
  expect(await sandbox.isRunning()).toBe(false);
  for (const call of [
    () => sandbox.getInfo(),
    () => sandbox.getMetrics(),
    () => sandbox.setTimeout(1000),
    () => sandbox.pause(),
    () => sandbox.createSnapshot(),
    () => sandbox.fork(),
    () => Sandbox.connect(sandboxId),
    () => Sandbox.connect("no-such-id"),
  ]) {
    expect(await failure(call())).toMatch(/^SandboxNotFoundError/);
  }
  for (const call of [
    () => sandbox.commands.run("true"),
    () => sandbox.files.read("a"),
    () => sandbox.files.exists("a"),
  ]) {
    expect(await failure(call())).toMatch(/^SandboxNotRunningError.*killed/);
  }
});

test("a create that is repeated under its idempotency key gives the same sandbox", async () => {
  const options = { idempotencyKey: "once" };
  const [first, second] = await Promise.all([Sandbox.create(options), Sandbox.create(options)]);
  expect(second.sandboxId).toBe(first.sandboxId);
  expect(await failure(Sandbox.create({ ...options, envs: { A: "1" } }))).toMatch(/409.*new key/);
});

test("setTimeout sets the end, connect only extends it, and the end kills", async () => {
  const sandbox = await expectTimeout(HOUR_MS, () => Sandbox.create({ timeoutMs: HOUR_MS }));
  const { endAt } = await sandbox.getInfo();
  await sandbox.connect({ timeoutMs: 60_000 });
  expect((await sandbox.getInfo()).endAt).toEqual(endAt);
  await expectTimeout(2 * HOUR_MS, () => sandbox.connect({ timeoutMs: 2 * HOUR_MS }));

  // Use does not hold the timeout off.
  const busy = await sandbox.commands.run("sleep 1000", { background: true, timeoutMs: 0 });
  await sandbox.setTimeout(0);
  expect(await failure(busy.wait())).toMatch(/^SandboxNotRunningError/);
  await node.untilState(sandbox.sandboxId, InstanceState.DESTROYED);
});

test("a pause keeps memory until connect, and has no timeout", async () => {
  const sandbox = await Sandbox.create();
  await serveHello(sandbox);
  const cat = await sandbox.commands.run("cat", { background: true, stdin: true, timeoutMs: 0 });

  expect((await Promise.all([sandbox.pause(), sandbox.pause()])).sort()).toEqual([false, true]);
  expect(await failure(cat.wait())).toMatch(/^SandboxNotRunningError.*paused/);
  expect((await node.get(sandbox.sandboxId)).policy.deadline).toBeUndefined();
  expect(await sandbox.isRunning()).toBe(false);
  expect(await failure(sandbox.files.read("/www/index.html"))).toMatch(/paused.*connect/);
  expect(await failure(sandbox.setTimeout(1000))).toMatch(/paused.*connect/);
  expect((await visit(sandbox.getHost(8000))).status).toBe(502);
  expect((await sandbox.getInfo()).state).toBe("paused");

  const connect = () => Sandbox.connect(sandbox.sandboxId, { timeoutMs: HOUR_MS });
  const again = await expectTimeout(HOUR_MS, () =>
    Promise.all([connect(), connect()]).then(([it]) => it),
  );
  const sameCat = await again.commands.connect(cat.pid);
  await sameCat.sendStdin("still here");
  await sameCat.closeStdin();
  expect((await sameCat.wait()).stdout).toBe("still here");
  expect(await visit(again.getHost(8000))).toEqual({ status: 200, body: "hello" });
});

test("each way to drop the memory keeps the files and ends the commands", async () => {
  const onTimeout = { action: "pause", mode: "filesystem" } as const;
  const sandbox = await Sandbox.create({ lifecycle: { onTimeout } });
  const ways = {
    pause: () => sandbox.pause({ mode: "filesystem" }).then(() => sandbox.connect()),
    async reboot() {
      await sandbox.pause();
      const [{ snapshotId }] = await node.snapshots(sandbox.sandboxId);
      const image = join(node.dataDir, "snapshots", snapshotId, "memory", "manifest.json");
      await eventually(() => hasChecksums(node, snapshotId));
      await truncate(image);
      expect(await failure(sandbox.connect())).toMatch(/400: .*onResume: "reboot"/);
      await sandbox.connect({ onResume: "reboot" });
    },
    async timeout() {
      await sandbox.setTimeout(0);
      await untilState(sandbox, "paused");
      await sandbox.connect();
    },
  };
  for (const [name, way] of Object.entries(ways)) {
    await sandbox.files.write("/kept", name);
    await sandbox.commands.run("sleep 1000", { background: true, timeoutMs: 0 });
    await way();
    expect(await sandbox.files.read("/kept")).toBe(name);
    expect(await sandbox.commands.list(), name).toEqual([]);
  }
});

test("with autoResume, use resumes a sandbox that timed out, and it pauses again", async () => {
  const lifecycle = { onTimeout: "pause", autoResume: true } as const;
  const sandbox = await Sandbox.create({ lifecycle });
  await serveHello(sandbox);
  await sandbox.setTimeout(1000);
  await untilState(sandbox, "paused");
  expect(await sandbox.isRunning()).toBe(false);
  expect((await sandbox.getInfo()).lifecycle).toEqual(lifecycle);

  expect(await visit(sandbox.getHost(8000))).toEqual({ status: 200, body: "hello" });
  await untilState(sandbox, "paused");
  expect(await sh(sandbox, "wget -qO- 127.0.0.1:8000")).toBe("hello");
  await untilState(sandbox, "paused");
  expect(await sandbox.commands.list()).toEqual([]);
});

test("a list is filtered by metadata, state, template and time, and comes in pages", async () => {
  const odd = { "a b&c=%20+": "é=&%+ \"'" };
  const first = await Sandbox.create({ metadata: { team: "x", ...odd } });
  const second = await Sandbox.create({ metadata: { team: "x" } });
  const third = await Sandbox.create("base:latest", { metadata: { team: "y" } });
  await second.pause();
  const [a, b, c] = [first, second, third].map(({ sandboxId }) => sandboxId);
  const pages = async (options) =>
    (await allPages(Sandbox.list(options))).map((page) => page.map((it) => it.sandboxId));

  expect(await pages({})).toEqual([[c, b, a]]);
  expect(await pages({ limit: 2 })).toEqual([[c, b], [a]]);
  expect(await pages({ limit: 1, order: "asc" })).toEqual([[a], [b], [c]]);
  expect(await pages({ query: { metadata: { team: "x" } }, limit: 1 })).toEqual([[b], [a]]);
  expect(await pages({ query: { metadata: { team: "x", ...odd } } })).toEqual([[a]]);
  expect(await pages({ query: { state: ["paused"] } })).toEqual([[b]]);
  expect(await pages({ query: { state: ["running"] } })).toEqual([[c, a]]);
  expect(await pages({ query: { template: "base:latest" } })).toEqual([[c]]);
  const { startedAt } = await second.getInfo();
  expect(await pages({ query: { startedAfter: startedAt } })).toEqual([[c, b]]);
  expect(await failure(pages({ nextToken: "nonsense" }))).toMatch(/400.*nextToken/);

  await third.kill();
  expect(await pages({})).toEqual([[b, a]]);
});

test("a sandbox can be closed to the internet, and its ports to strangers", async () => {
  const network = { allowPublicTraffic: false };
  const sandbox = await Sandbox.create({ allowInternetAccess: false, network });
  expect(await sandbox.getInfo()).toMatchObject({ allowInternetAccess: false, network });
  await serveHello(sandbox);
  const host = sandbox.getHost(8000);
  const token = sandbox.trafficAccessToken;
  expect((await visit(host)).status).toBe(403);
  expect((await visit(host, { "e2b-traffic-access-token": token })).body).toBe("hello");
  // That token is for visitors, and opens no commands or files.
  expect(
    (await visit(sandbox.getHost(49_983), { "x-access-token": token }, "/health")).status,
  ).toBe(401);

  const outside = await outsideHost();
  onTestFinished(outside.close);
  const [open, denied] = await Promise.all([
    Sandbox.create(),
    Sandbox.create({ network: { denyOut: ({ allTraffic }) => [allTraffic] } }),
  ]);
  const { snapshotId } = await open.createSnapshot();
  const closedCopy = await Sandbox.create(snapshotId, { allowInternetAccess: false });
  const [fork] = (await sandbox.fork()) as Sandbox[];
  const ask = (it: Sandbox) => sh(it, `nc -w 2 ${outside.address} 80 || echo closed`);
  expect(await ask(open)).toBe(outside.gateway);
  const closed = [sandbox, denied, closedCopy, fork];
  expect(await Promise.all(closed.map(ask))).toEqual(closed.map(() => "closed"));
  await Sandbox.deleteSnapshot(snapshotId);
});

test("sandboxes, their commands and their timeouts outlive the node", async () => {
  const sandbox = await Sandbox.create();
  const { pid } = await sandbox.commands.run("sleep 1000", { background: true });
  const { endAt } = await sandbox.getInfo();
  await node.restart("SIGKILL");
  // The SDK first tries the connections that it had.
  await eventually(() => sandbox.isRunning().catch(() => false));
  expect((await sandbox.getInfo()).endAt).toEqual(endAt);
  expect(await sandbox.commands.list()).toMatchObject([{ pid, args: ["-l", "-c", "sleep 1000"] }]);
});
