import { afterEach, expect, test } from "vitest";
import { PortAccess } from "../../src/sdk/index.js";
import { eventually } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { cliFor } from "./cli.js";

const node = await nodeForFile();
const image = await busyboxImage();
const { attempt, barista, json } = cliFor(node.socket);

afterEach(() => node.destroyAll());

async function marked(name: string) {
  const id = await barista("run", "--name", name, "--ttl", "1h", "--mem-mib", "128", image);
  await node.sh(id, `echo ${name} >/tmp/memory`);
  return id;
}

test("an instance is forked several times over, one id a line, and no snapshot is left", async () => {
  const parent = await marked("parent");
  const ids = (await barista("fork", "Parent", "--count", "3", "--name", "try")).split("\n");
  expect(new Set(ids).size).toBe(3);
  for (const id of ids) expect(await node.sh(id, "cat /tmp/memory")).toBe("parent");
  expect(await barista("get", "try-3")).toMatch(new RegExp(`^forked from +${parent}`, "m"));
  expect(await json("snapshots")).toEqual([]);

  const single = await json("fork", "try-1", "--ttl", "none");
  expect(single).toMatchObject({ kind: "fork", actual_fork_mode: "FORK_MODE_FULL_COPY" });
  expect(await json("get", single.instance_id)).toMatchObject([
    { ttl_seconds: 0, name: "", lineage: { lineage_id: parent } },
  ]);
  expect((await attempt("fork", parent, "--require-cow")).code).toBe(3);
});

test("a named snapshot is a source of forks, also after gc and after its instance", async () => {
  const parent = await marked("builder");
  await barista("snapshot", "create", parent, "--name", "warm");
  await barista("destroy", parent, "--keep-snapshots");
  expect(await barista("gc")).toMatch(/^Compacted 1 snapshot\nFreed [\d.]+ MiB$/);
  expect(await json("snapshots")).toMatchObject([{ name: "warm", compacted: true }]);

  const id = await barista("run", "--from", " Warm ", "--name", "worker", "-e", "TASK=one");
  expect(await node.sh("worker", "cat /tmp/memory; echo $TASK")).toBe("builder\none");
  expect(await json("get", id)).toMatchObject([{ ready: true, ttl_seconds: 3600 }]);
  expect(await node.sh(await barista("fork", "warm"), "cat /tmp/memory")).toBe("builder");
  await node.deleteSnapshot((await node.snapshots(parent))[0].snapshotId);
});

test("a template outlives its instance, and its name is replaced only on request", async () => {
  await marked("maker");
  await barista("template", "create", "base", "maker");
  const taken = await attempt("template", "create", "base", "maker");
  expect([taken.code, taken.stderr]).toEqual([1, expect.stringContaining('"base" already')]);
  await node.sh("maker", "echo newer >/tmp/memory");
  await node.snapshot("maker", "second");
  await barista("template", "create", "base", "maker/second", "--replace", "-l", "a=1");
  await barista("destroy", "maker");
  expect(await json("template", "ls")).toMatchObject([{ name: "base", image, labels: { a: "1" } }]);
  expect(await barista("template", "ls")).toMatch(/^base +MEMORY_AND_DISK +runsc/m);

  const id = await barista("run", "--from", "base");
  await barista("template", "rm", "base");
  expect(await node.sh(id, "cat /tmp/memory")).toBe("newer");
  expect(await json("template", "ls")).toEqual([]);
});

test("a fork's log has only its own output, and a stopped instance is forked several times", async () => {
  const workload = "echo parent; until [ -e /go ]; do sleep 0.1; done; echo fork; sleep 1000";
  const parent = await barista("run", "--mem-mib", "128", image, "sh", "-c", workload);
  await eventually(() => barista("logs", parent));
  const fork = await barista("fork", parent);
  await node.sh(fork, "touch /go");
  await eventually(async () => (await barista("logs", fork)).includes("fork"));
  expect(await barista("logs", fork)).toBe("fork");

  await node.stop(fork, 0);
  const ids = (await barista("fork", fork, "--count", "2")).split("\n");
  expect(await Promise.all(ids.map((id) => node.sh(id, "ls /go")))).toEqual(["/go", "/go"]);
});

test("each option of a fork changes only what it names", async () => {
  const walls = ["--network", "none", "--allow-host", "8000", "--allow-net", "10.77.0.0/24"];
  const sleep = ["--ttl", "1h", "--ttl-action", "stop", "--wake-on-use", "--private", "80"];
  const rest = ["-l", "a=1", "-e", "A=1", "--post-restore-cmd", "true", "--mem-mib", "128"];
  const parent = await barista("run", ...walls, ...sleep, ...rest, image);
  await node.snapshot(parent, "closed");
  async function settingsOf(id: string) {
    const { spec, policy } = await node.get(id);
    const { none, allowHostPorts, allowNets } = spec.network;
    const { ttlSeconds, ttlAction, wakeOnUse } = policy;
    const ports = policy.ports.map(({ port, access }) => `${port} ${PortAccess[access]}`);
    const kept = { labels: spec.labels, env: spec.process.env, hooks: spec.hooks };
    return { none, allowHostPorts, allowNets, ttlSeconds, ttlAction, wakeOnUse, ports, ...kept };
  }
  const parents = await settingsOf(parent);
  const cases = [
    ["fork closed --allow-host 9000", { allowHostPorts: [8000, 9000] }],
    [
      "run --from closed --allow-net 10.78.0.1 --public 81 --ttl 1m -l b=2 -e B=2",
      {
        allowNets: ["10.77.0.0/24", "10.78.0.1"],
        ports: ["80 PRIVATE", "81 PUBLIC"],
        ttlSeconds: 60n,
        labels: { a: "1", b: "2" },
        env: { A: "1", B: "2" },
      },
    ],
    ["fork closed --network default", { none: false }],
    ["fork closed --reset-allowed --allow-host 9000", { allowHostPorts: [9000], allowNets: [] }],
  ] as const;
  for (const [line, changes] of cases) {
    const fork = await barista(...line.split(" "));
    expect(await settingsOf(fork), line).toEqual({ ...parents, ...changes });
  }
});

test("a source that is unknown or ambiguous is refused, and so is what a snapshot decides", async () => {
  const [one, two] = [await marked("one"), await marked("two")];
  await Promise.all([node.snapshot(one, "same"), node.snapshot(two, "same")]);
  await node.snapshot(two, "one");
  const refusals = [
    [["fork", "nothing"], 1, /no instance or snapshot "nothing"/],
    [["fork", "one"], 6, /names both the instance/],
    [["run", "--from", "same"], 6, /Several instances have a snapshot named "same"/],
    [["run", "--from", "one/same", "--mem-mib", "64"], 6, /cannot shrink to 64/],
    [["run", "--from", "one/same", image], 2, /decides the image/],
    [["run", "--reset-allowed", image], 2, /need --from/],
    [["run"], 2, /Name an image, or give --from/],
  ] as const;
  for (const [args, code, message] of refusals) {
    expect(await attempt(...args)).toMatchObject({ code, stderr: expect.stringMatching(message) });
  }
  expect(await node.sh(await barista("run", "--from", "two/same"), "cat /tmp/memory")).toBe("two");
});
