import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { connect } from "node:tls";
import { Sandbox } from "e2b";
import { expect, onTestFinished, test } from "vitest";
import { Etcd } from "../../src/fleet/etcd.js";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { Barista } from "../../src/sdk/index.js";
import { cliFor, launch } from "../cli/cli.js";
import { eventually, key, refusal } from "../support/driver.js";
import { busyboxImage } from "../support/images.js";
import { livesOf, runSession, SESSION } from "../support/session.js";
import { seeded } from "../support/workload.js";
import { fleetForFile } from "./support.js";

const fleet = await fleetForFile((n) => ({
  args: ["--memory-mib", n === 0 ? "512" : "2048", "--overcommit", "1", "--lost-after", "60s"],
}));
const { nodes, runCounter } = fleet;
const [a, b, c] = nodes;
const [onA, onB, onC] = nodes.map((it) => cliFor(it.socket));

test("a counter in memory goes round all three nodes, while the gateways hold its requests", async () => {
  const counter = await runCounter(a, { name: "counter" });
  await a.sh("counter", "echo kept >/file");
  await a.snapshot("counter", "early");
  let isMoving = true;
  const asking = (async () => {
    for (let n = 0; isMoving; n++) await counter.next(nodes[n % 3]);
  })();
  for (const [cli, to] of [
    [onC, b],
    [onA, c],
    [onB, a],
  ] as const) {
    await Promise.race([
      asking,
      cli.barista("move", "counter", to === b ? to.address : to.id.toLowerCase()),
    ]);
    expect(await cli.json("get", "counter")).toMatchObject([
      { node_id: to.id, state: "INSTANCE_STATE_RUNNING" },
    ]);
    await counter.untilHeardFrom(to);
  }
  isMoving = false;
  await asking;
  expect(await b.sh("counter", "cat /file")).toBe("kept");
  expect((await b.get("counter")).executionEpoch).toBe(3n);
  for (const { dataDir } of [b, c]) expect(readdirSync(join(dataDir, "instances"))).toEqual([]);

  expect((await counter.siteOn(b).fetch("/")).status).toBe(401);
  const forged = { "barista-loopback": "yes", "barista-hops": "1" };
  expect((await counter.siteOn(b).fetch("/", { headers: forged })).status).toBe(401);
  expect(Object.keys((await counter.ask(b)).headers).join()).not.toContain("barista");

  // Its snapshot has gone round with it.
  await onB.barista("rollback", "counter", "early");
  expect(await counter.ask(c)).toMatchObject({ secret: counter.secret, count: 2 });
  await a.destroy("counter");
  fleet.witness.repeats.length = 0;
});

test("any node answers for any instance, and names are the fleet's", async () => {
  const id = await runSession(b, {}, { policy: { name: "shared" } });
  const lives = await livesOf(c, id);
  const taken = await refusal(
    a.api.createInstance({
      spec: await a.spec(await busyboxImage()),
      policy: { name: "Shared" },
      ...key(),
    }),
  );
  expect(taken.message).toContain(`"shared" belongs to ${id}`);

  await using sdk = new Barista({ node: a.socket });
  const box = await sdk.connect("shared");
  await using events = await box.events();
  const bytes = Buffer.alloc(3 << 20, "x");
  await box.files.writeFile("/large", bytes);
  expect(
    (await box.exec(["sh", "-c", "cat - /large | wc -c"], { input: "abc" })).stdout.trim(),
  ).toBe(String(bytes.length + 3));
  const { opId } = await box.pause();
  for await (const { state } of events) if (state === InstanceState.PAUSED) break;
  expect(await c.api.getOperation({ opId })).toMatchObject({ kind: "pause" });
  expect(await onC.json("ls")).toMatchObject([
    { name: "shared", state: "INSTANCE_STATE_PAUSED", node_id: b.id },
  ]);
  expect(await onC.json("stats")).toMatchObject([{ name: "shared" }]);

  await onA.barista("snapshot", "create", "shared", "--name", "good");
  expect((await onC.json("snapshots")).map(({ name }) => name)).toContain("good");
  expect(await livesOf(a, await onC.barista("run", "--from", "good"))).toEqual(lives);
  await onC.barista("commit", "shared", "made");
  expect(await onC.barista("images")).toContain("made");
  expect((await onA.json("nodes")).map((it) => it.node_id).sort()).toEqual(
    nodes.map((it) => it.id).sort(),
  );
});

test("keys, secrets, quotas and templates are the fleet's, within a project's walls", async () => {
  const id = await runSession(b);
  const lives = await livesOf(b, id);
  await onA.barista("template", "create", "base", id);
  await b.destroy(id);
  const fork = await onC.barista("run", "--from", "base");
  expect([(await a.get(fork)).nodeId, await livesOf(a, fork)]).toEqual([c.id, lives]);
  const twice = { source: "base", count: 2, ...key() };
  const { opId } = await b.done(b.api.forkInstance(twice));
  expect(await c.api.forkInstance(twice)).toMatchObject({ opId });
  await onB.barista("template", "rm", "base");
  expect(await onC.json("template", "ls")).toEqual([]);

  await launch(["secret", "set", "KEY", "--domain", "api.test"], onA).finish("hidden");
  expect(await onC.json("secret", "ls")).toMatchObject([{ name: "KEY" }]);
  const token = await onA.barista("key", "create", "ci", "--project", "red");
  await using red = new Barista({ node: b.socket, token });
  expect(await red.list()).toEqual([]);
  await expect(red.connect(fork)).rejects.toThrow("no instance");
  await onA.barista("--project", "red", "quota", "--instances", "1");
  await using redOnC = new Barista({ node: c.socket, token });
  for (const cli of [onB, onC])
    await cli.barista("--project", "red", "pull", await busyboxImage(), "--as", "tiny");
  // An id is in every public address of its instance, and one that a client has chosen is checked on one node.
  const { oci } = (await c.get(fork)).spec.template;
  const spec = { instanceId: fork, template: { oci } };
  const inRed = { headers: { authorization: `Bearer ${token}` } };
  await expect(b.done(b.api.createInstance({ spec, ...key() }, inRed))).rejects.toThrow(
    /nother node has taken/,
  );
  expect([(await b.get(fork)).nodeId, await livesOf(b, fork)]).toEqual([c.id, lives]);
  await red.create("tiny");
  await expect(redOnC.create("tiny")).rejects.toThrow("has taken 1 of its quota of 1 instances");
  await onC.barista("key", "rm", "ci", "--project", "red");
  await expect(red.list()).rejects.toThrow("revoked");
  await onB.barista("secret", "rm", "KEY");
  expect(await onA.json("secret", "ls")).toEqual([]);
});

test("E2B's SDK reaches a sandbox through every node", async () => {
  await b.done(b.api.pullImage({ image: await busyboxImage(), name: "tiny", ...key() }));
  const apiKey = readFileSync(join(c.dataDir, "e2b-key"), "utf8").trim();
  const via = ({ gateway }) => ({
    apiKey,
    apiUrl: `http://${gateway}`,
    sandboxUrl: `http://${gateway}`,
  });
  const { sandboxId } = await Sandbox.create("tiny", via(b));
  const sandbox = await Sandbox.connect(sandboxId, via(a));
  await sandbox.files.write("/tmp/note", "hello");
  for (const node of [a, b])
    await eventually(async () => (await Sandbox.getMetrics(sandboxId, via(node))).length > 1);
  await Sandbox.pause(sandboxId, via(c));
  const again = await Sandbox.connect(sandboxId, via(c));
  expect((await again.commands.run("cat /tmp/note")).stdout).toBe("hello");
  expect(await Sandbox.kill(sandboxId, via(a))).toBe(true);
});

test("a new or waking instance goes where there is room, and an evacuation carries the rest", async () => {
  const sleeper = await runCounter(a);
  await a.pause(sleeper.id);
  const filler = await runSession(a, { resources: { ...SESSION.resources, memMib: 400n } });
  const lives = await livesOf(a, filler);
  expect((await a.get(await runSession(a))).nodeId).not.toBe(a.id);
  await sleeper.next(a);
  expect((await a.get(sleeper.id)).nodeId).not.toBe(a.id);

  expect((await onA.attempt("drain", "--evacuate")).stderr).toContain("moved 1 of 1");
  expect((await a.get(filler)).nodeId).not.toBe(a.id);
  expect(await livesOf(a, filler)).toEqual(lives);
  expect((await onB.attempt("move", filler, a.id)).stderr).toContain("it has been drained");
  await a.restart();
});

test("a page of etcd's keys is right, whatever has changed since it was last read", async () => {
  const etcd = new Etcd(fleet.etcd.options, "pages/");
  onTestFinished(() => etcd.close());
  const random = seeded();
  const pick = (count: number) => Math.floor(random() * count);
  // Long runs of one letter make the keys dense in some places, and sparse in others.
  const someKey = () => `k${Array.from({ length: 1 + pick(8) }, () => "aaabc"[pick(5)]).join("")}`;
  const keys = new Set<string>();
  await etcd.commit(
    [],
    ["j", "l"].map((it) => [it, Buffer.of(1)]),
  );
  for (let round = 0; round < 100; round++) {
    const toggled = [...new Set([someKey(), someKey(), someKey()])];
    await etcd.commit(
      [],
      toggled.map((it) => (keys.delete(it) ? [it] : keys.add(it) && [it, Buffer.of(1)])),
    );
    const [limit, after] = [1 + pick(6), pick(3) ? someKey() : undefined];
    const expected = [...keys]
      .sort()
      .filter((it) => it > (after ?? ""))
      .slice(0, limit);
    expect((await etcd.range("k", limit, after)).map(({ key }) => key)).toEqual(expected);
  }
});

test("a request that etcd refuses disturbs no other, and no instance is too large for etcd", async () => {
  const etcd = new Etcd(fleet.etcd.options, "large/");
  onTestFinished(() => etcd.close());
  await expect(etcd.commit([], [["key", Buffer.alloc(1800 << 10)]])).rejects.toThrow("too large");
  expect(etcd.isReachable).toBe(true);

  const id = await a.create(await busyboxImage(), SESSION);
  const grow = (from: number, count: number) =>
    b.api.updateInstance({
      instanceId: id,
      env: Object.fromEntries(
        Array.from({ length: count }, (_, n) => [`V${from + n}`, "x".repeat(100 << 10)]),
      ),
    });
  await grow(0, 12);
  await expect(grow(12, 4)).rejects.toThrow("at most 1280 KiB");
  await b.destroy(id);
});

test("the port for peers takes nobody without the fleet's certificate", async () => {
  const [host, port] = a.address.split(":");
  const socket = connect({
    host,
    port: Number(port),
    rejectUnauthorized: false,
    ALPNProtocols: ["h2"],
  });
  const outcome = await new Promise((resolve) =>
    socket
      .on("error", () => {})
      .once("data", resolve)
      .once("close", () => resolve("closed")),
  );
  expect(outcome).toBe("closed");
});
