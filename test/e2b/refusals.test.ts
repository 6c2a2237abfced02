import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { Sandbox, Secret, Template, Volume } from "e2b";
import { beforeAll, expect, test } from "vitest";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { e2bNode, failure } from "./support.js";

// There is room for two sandboxes.
const args = ["--memory-mib", "2048", "--overcommit", "1"];
const { node, url, apiKey, visit } = await e2bNode({ args });
let sandbox: Sandbox;
beforeAll(async () => {
  sandbox = await Sandbox.create({ timeoutMs: 3_600_000 });
});

test("the API key and the node's token are not each other", async () => {
  expect(apiKey).toMatch(/^e2b_[\da-f]{64}$/);
  const token = (await readFile(join(node.dataDir, "token"), "utf8")).trim();
  for (const wrong of [token, "e2b_00"]) {
    expect(await failure(Sandbox.create({ apiKey: wrong }))).toMatch(
      /^AuthenticationError.*e2b-key/,
    );
    expect(await failure(Sandbox.kill(sandbox.sandboxId, { apiKey: wrong }))).toMatch(
      /^AuthenticationError/,
    );
  }
  expect((await fetch(`${url}/v2/sandboxes`)).status).toBe(401);
  expect((await visit("localhost")).body).toContain("PORT-INSTANCE.localhost");
});

test("one sandbox's access token does not open another", async () => {
  const other = await Sandbox.create();
  const { sandboxId } = sandbox;
  const stranger = new Sandbox({
    sandboxId,
    envdVersion: "0.6.4",
    envdAccessToken: other.envdAccessToken,
  });
  for (const call of [
    () => stranger.commands.run("true"),
    () => stranger.commands.list(),
    () => stranger.files.read("/etc/passwd"),
    () => stranger.files.write("/a", "a"),
    () => stranger.isRunning(),
  ]) {
    expect(await failure(call())).toMatch(/^AuthenticationError/);
  }
  await other.kill();
});

test.for([
  ["volumeMounts", { volumeMounts: { "/data": "mine" } }],
  ["mcp", { template: "base", mcp: { duckduckgo: {} } }],
  ["iam", { iam: { tokens: { a: { audience: "a", tokenType: "JWT-SVID" } } } }],
  ["network.allowOut", { network: { allowOut: ["10.0.0.0/8"] } }],
  ["network.denyOut", { network: { denyOut: ["10.0.0.0/8"] } }],
  ["network.rules", { network: { rules: { "a.test": [] } } }],
  ["network.egressProxy", { network: { egressProxy: { address: "a.test:1" } } }],
  ["network.dnsServers", { network: { dnsServers: [] } }],
  ["network.maskRequestHost", { network: { maskRequestHost: "a.test" } }],
  ["network.httpsPorts", { network: { httpsPorts: [443] } }],
] as const)("the option %s is refused by its name", async ([name, options]) => {
  expect(await failure(Sandbox.create(options))).toContain(
    `501: Barista does not serve the option "${name}"`,
  );
});

test("templates, volumes, secrets and network changes are refused, with what to do instead", async () => {
  const template = Template().fromImage("base");
  expect(await failure(Template.build(template, "mine"))).toMatch(/501: .*Build an OCI image/);
  expect(await failure(Template.exists("base"))).toMatch(/501: .*Build an OCI image/);
  expect(await failure(Template.removeTags("base", "a"))).toMatch(/501: .*Build an OCI image/);
  expect(await failure(Volume.create("mine"))).toMatch(/501: .*volumes/);
  expect(await failure(Secret.create("mine", "value"))).toMatch(/501: .*in envs/);
  expect(await failure(sandbox.updateNetwork({}))).toMatch(/501: .*when you create/);
});

test("a bad request is refused, and leaves no sandbox", async () => {
  const before = await Sandbox.list().nextItems();
  expect(await failure(Sandbox.create({ timeoutMs: -5000 }))).toMatch(/400: "timeout"/);
  expect(await failure(Sandbox.create({ envs: { "A=B": "" } }))).toMatch(
    /400: .*cannot name a variable/,
  );
  expect(await failure(Sandbox.create({ metadata: { a: "a".repeat(5000) } }))).toMatch(
    /400: "metadata".*4096/,
  );
  expect(await failure(Sandbox.create({ envs: { A: "a".repeat(2 << 20) } }))).toMatch(
    /400: .*Send less/,
  );
  const response = await fetch(`${url}/sandboxes`, {
    method: "POST",
    headers: { "x-api-key": apiKey },
    body: "{",
  });
  expect(await response.json()).toMatchObject({ code: 400 });
  expect(await Sandbox.list().nextItems()).toEqual(before);
});

test("a watch that polls is refused in the Connect protocol's own form", async () => {
  const response = await fetch(`${url}/filesystem.Filesystem/CreateWatcher`, {
    method: "POST",
    headers: { "e2b-sandbox-id": sandbox.sandboxId, "x-access-token": sandbox.envdAccessToken },
  });
  expect(response.status).toBe(501);
  expect(await response.json()).toMatchObject({ code: "unimplemented" });
});

test("a full node refuses a fork or a create, and keeps nothing of it", async () => {
  const outcomes = await sandbox.fork({ count: 2 });
  expect(outcomes.map((it) => it.constructor.name).sort()).toEqual(["RateLimitError", "Sandbox"]);
  const refused = await failure(Sandbox.create({ retries: 0 }));
  expect(refused).toMatch(/^RateLimitError.*MiB/);
  expect(refused).not.toContain("barista destroy");
  const { instances } = await node.api.listInstances({});
  expect(instances.filter(({ state }) => state !== InstanceState.DESTROYED)).toHaveLength(2);
});
