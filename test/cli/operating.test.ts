import { afterEach, expect, test } from "vitest";
import { InstanceState } from "../../src/sdk/index.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { CLI } from "../support/node.js";
import { cliFor, Launched } from "./cli.js";

const node = await nodeForFile();
const image = await busyboxImage();
const { env, attempt, barista, json } = cliFor(node.socket);
const stateOf = async (id: string) => InstanceState[(await node.get(id)).state];
const statesOf = (...ids: string[]) => Promise.all(ids.map(stateOf));
const create = (name: string, labels = {}) => node.create(image, { labels }, { policy: { name } });

afterEach(() => node.destroyAll());

test("a selector acts on the instances that have every label, and on no others", async () => {
  const ids = [
    await create("red-1", { team: "red", tier: "1" }),
    await create("red-2", { team: "red", tier: "2" }),
    await create("blue-1", { team: "blue", tier: "1" }),
  ];
  const names = async (...args: string[]) =>
    (await json(...args)).map(({ name }: { name: string }) => name).sort();
  expect(await names("ls", "-l", "team=red", "-l", "tier=1")).toEqual(["red-1"]);
  expect(await names("stats", "--label", "team=red")).toEqual(["red-1", "red-2"]);

  await barista("start", "-l", "team=red");
  expect((await barista("checkpoint", "-l", "team=red")).split("\n")).toHaveLength(2);
  await node.pause("red-1");
  const { code, stderr } = await attempt("pause", "-l", "team=red");
  expect(code).toBe(0);
  expect(stderr).toContain("red-1: nothing to do");
  expect(stderr).toContain("red-2: pause: done");
  expect(await statesOf(...ids)).toEqual(["PAUSED", "PAUSED", "CREATED"]);
  await barista("pause", "-l", "team=red", "--strict");

  const none = await attempt("destroy", "-l", "team=");
  expect([none.code, none.stderr]).toEqual([0, expect.stringContaining("No instance has")]);
  await barista("destroy", "-l", "team=red");
  expect(await statesOf(...ids)).toEqual(["DESTROYED", "DESTROYED", "CREATED"]);
});

test("among many, each failure is named and the others go on", async () => {
  const labels = { team: "mixed" };
  const unborn = [await create("unborn-1", labels), await create("unborn-2", labels)];
  const running = await node.run(image, { labels });
  const { code, stdout, stderr } = await attempt("pause", "-l", "team=mixed", "--json");
  expect(code).toBe(6);
  expect(JSON.parse(stdout)).toMatchObject({ instance_id: running, state: "OPERATION_STATE_DONE" });
  const failures = stderr.trim().split("\n");
  expect(failures.map((line) => JSON.parse(line).instance_id).sort()).toEqual(unborn.sort());
});

test("a verb takes several instances, and goes on after one that is unknown", async () => {
  const ids = [await create("a"), await create("b"), await create("c")];
  await barista("update", "a", "b", "--ttl", "1m");
  expect(await json("get", "a", "b", "c")).toMatchObject(
    [60, 60, 0].map((ttl_seconds) => ({ ttl_seconds })),
  );
  expect(await json("stats", "c", "a")).toMatchObject([{ name: "c" }, { name: "a" }]);
  const { code, stderr } = await attempt("destroy", "a", "nobody", "b");
  expect([code, stderr]).toEqual([1, expect.stringMatching(/^error: nobody: /m)]);
  expect(await statesOf(...ids)).toEqual(["DESTROYED", "DESTROYED", "CREATED"]);
});

test("five clients that pause and resume one instance at once all succeed", async () => {
  const id = await node.run(image, { resources: { memMib: 128n } });
  await node.sh(id, "echo kept >/dev/shm/memory");
  async function client() {
    for (const verb of ["pause", "resume"]) await barista(verb, id, "--require-memory");
  }
  await Promise.all(Array.from({ length: 5 }, client));
  expect(await node.sh(id, "cat /dev/shm/memory")).toBe("kept");
});

test("on a terminal, destroy asks before it removes named snapshots", async () => {
  const ids = [await node.run(image), await create("plain")];
  await node.snapshot(ids[0], "precious");
  ids.push((await node.fork(await node.snapshot(ids[0]))).instanceId);
  await node.snapshot(ids[2], "other");
  const onTerminal = (...args: string[]) =>
    new Launched(["script", "-qec", `"$CLI" destroy ${args.join(" ")}`, "/dev/null"], {
      env: { ...env, CLI },
    });
  async function answering(answer: string) {
    const destroy = onTerminal(ids[0], "plain");
    await destroy.printed(/precious of .*\[y\/N\]/);
    destroy.child.stdin.write(`${answer}\n`);
    return (await destroy.outcome).code;
  }
  expect(await answering("")).toBe(1);
  expect(await statesOf(...ids)).toEqual(["RUNNING", "CREATED", "RUNNING"]);
  expect(await answering("Y")).toBe(0);
  expect((await onTerminal(ids[2], "--yes").outcome).code).toBe(0);
  expect(await statesOf(...ids)).toEqual(["DESTROYED", "DESTROYED", "DESTROYED"]);
});

test("a TTL and a deadline are set at the start, and update changes only what it is given", async () => {
  const deadline = ["--deadline", "2100-01-01 01:00+01:00", "--deadline-action", "Destroy"];
  const id = await barista("run", "--ttl", "1h30m", "--ttl-action", "stop", ...deadline, image);
  const policy = {
    ttl_seconds: 5400,
    ttl_action: "TTL_ACTION_STOP",
    deadline: Date.UTC(2100, 0) / 1000,
    deadline_action: "TTL_ACTION_DESTROY",
  };
  expect(await json("update", id, "--name", "timed")).toMatchObject([{ ...policy, name: "timed" }]);
  expect(await barista("get", "timed")).toMatch(/STOP after 5400 s.*DESTROY at 2100-01-01T00:00/s);
  expect(await json("update", "timed", "--deadline", "none", "--ttl", "0")).toMatchObject([
    { ...policy, name: "timed", deadline: null, ttl_seconds: 0, ttl_deadline: null },
  ]);
  await barista("update", "timed", "--ttl-seconds", "1");
  await node.untilState(id, InstanceState.STOPPED);
});

test("stats, df and node info show what a running instance takes", async () => {
  const id = await node.run(image);
  const [stats, ...others] = await json("stats", id);
  expect([stats.state, others]).toEqual(["INSTANCE_STATE_RUNNING", []]);
  expect(stats.memory_bytes).toBeGreaterThan(0);
  expect(stats.disk.apparent_bytes).toBeGreaterThan(stats.disk.allocated_bytes);
  expect(await barista("stats")).toMatch(new RegExp(`^${id} +- +RUNNING +[\\d.]+ MiB`, "m"));

  const usage = await json("df");
  expect(usage.disks.apparent_bytes).toBeGreaterThanOrEqual(stats.disk.apparent_bytes);
  expect(Math.min(usage.reserved_bytes, usage.free_bytes)).toBeGreaterThan(0);
  expect(await barista("df")).toMatch(/^images +[\d.]+ MiB +[\d.]+ MiB$/m);
  expect(await barista("node", "info")).toMatch(/^total .* MiB of memory.*\nallocatable .* MiB/m);
});

test("drain pauses what it can, and names the instance that it cannot", async () => {
  const sound = await node.run(image, { hooks: { preSnapshotCmd: ["false"] } });
  // The hook holds the pause until a destroy cancels it.
  const hooks = { preSnapshotCmd: ["sleep", "1000"], preSnapshotTimeoutMs: 600_000 };
  const doomed = await node.run(image, { hooks });

  const drain = attempt("drain");
  await node.untilState(doomed, InstanceState.PAUSING);
  await node.destroy(doomed);
  const { code, stderr } = await drain;
  expect(code).toBe(1);
  expect(stderr).toMatch(new RegExp(`^error: instance ${doomed}: `, "m"));
  expect(stderr).toContain(`instance ${sound}: pause: degraded: `);
  expect(await stateOf(sound)).toBe("PAUSED");
  expect(await json("drain")).toEqual([]);
});
