import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { Sandbox } from "e2b";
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
  ["iam", { iam: { tokens: { a: { audience: "a", tokenType: "JWT-SVID" } } } }],
  ["network.egressProxy", { network: { egressProxy: { address: "a.test:1" } } }],
] as const)("the option %s is refused by its name", async ([name, options]) => {
  expect(await failure(Sandbox.create(options))).toContain(
    `501: Barista does not serve the option "${name}"`,
  );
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

test("the code interpreter's port runs code only for the holder of the access token", async () => {
  const post = async (path: string, token = "") => {
    const headers = { "e2b-sandbox-id": sandbox.sandboxId, "e2b-sandbox-port": "49999" };
    const options = { method: "POST", headers: { ...headers, "x-access-token": token } };
    return (await fetch(url + path, options)).status;
  };
  await sandbox.commands.run("httpd -p 49999");
  expect([await post("/execute"), await post("/contexts/%2e%2e%2fexecute", "wrong")]).toEqual([
    403, 403,
  ]);
  // That is the answer of httpd.
  expect(await post("/execute", sandbox.envdAccessToken)).toBe(501);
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
