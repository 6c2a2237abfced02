import { mkdtemp } from "node:fs/promises";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { afterAll, afterEach, beforeAll, expect, onTestFinished, test } from "vitest";
import { InstanceState, TtlAction } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { remove } from "../../src/host/files.js";
import { cliFor, launch } from "../cli/cli.js";
import { siteAt } from "../gateway/web.js";
import { busyboxImage } from "../support/images.js";
import { startNode } from "../support/node.js";
import { modelOver, onStdio } from "./client.js";

const SETTINGS = ["--image", "tiny"];

const node = await startNode({ gateway: true });
const cli = cliFor(node.socket);
beforeAll(async () => {
  for (const project of ["default", "red"])
    await cli.barista("--project", project, "pull", await busyboxImage(), "--as", "tiny");
});
afterEach(() => node.destroyAll());
afterAll(() => node.close());

const idIn = (text: string) => /[0-9A-Z]{26}/.exec(text)[0];

async function serveHttp() {
  const server = launch(["mcp", "--listen", "127.0.0.1:0", ...SETTINGS], cli);
  onTestFinished(() => void server.child.kill());
  return new URL(await server.printed(/http:\S+\/mcp/));
}

async function onHttp(name: string, url?: URL) {
  const key = await cli.barista("key", "create", name, "--project", "red");
  const headers = { authorization: `Bearer ${key}` };
  return new StreamableHTTPClientTransport(url ?? (await serveHttp()), {
    requestInit: { headers },
  });
}

test.each([
  ["stdio", () => onStdio(node.socket, SETTINGS)],
  ["HTTP", () => onHttp("model")],
])("a model does a whole task over %s, with a pause in the middle", async (_, transport) => {
  const { call, refusal } = await modelOver(await transport());
  const sandbox = idIn(await call("create_sandbox", { memory_mib: 256 }));
  const run = (command: string, more = {}) => call("run_command", { sandbox, command, ...more });
  const file = { sandbox, path: "/www/index.html" };
  await call("write_file", { ...file, content: "one\r\ntwo\r\n" });
  const server = idIn(
    await run("echo serving; exec httpd -f -p 8000 -h /www", { background: true }),
  );
  const url = new URL(await call("get_port_url", { sandbox, port: 8000 }));
  await call("checkpoint", { sandbox, name: "early" });

  expect((await node.get(sandbox)).policy).toMatchObject({
    ttlSeconds: 300n,
    ttlAction: TtlAction.PAUSE,
  });
  await node.update(sandbox, { ttlSeconds: 1n });
  await node.until(sandbox, ({ state }) => state === InstanceState.PAUSED);
  await node.update(sandbox, { ttlSeconds: 0n });
  await call("edit_file", { ...file, old_text: "one\ntwo", new_text: "1\n2" });
  const site = siteAt(node.gateway, url.hostname);
  expect((await site.fetch(`/${url.search}`)).body).toBe("1\r\n2\r\n");
  expect((await site.fetch("/")).status).toBe(401);
  expect(await call("read_command_output", { sandbox, command_id: server })).toMatch(
    /Still running.*\nserving/,
  );
  expect(await refusal("edit_file", { ...file, old_text: "three", new_text: "" })).toContain(
    "Read the file",
  );

  const copy = idIn(await call("fork", { sandbox }));
  await call("rollback", { sandbox, checkpoint: "early" });
  expect([
    await call("read_file", file),
    await call("read_file", { ...file, sandbox: copy }),
  ]).toEqual(["one\r\ntwo\r\n", "1\r\n2\r\n"]);
  expect(await call("kill_command", { sandbox, command_id: server })).toContain("Exit code 137");

  const long = await run("seq 20000; exit 3");
  expect(long).toMatch(/Exit code 3.\n1\n2\n.*left out.*\n20000\n$/s);
  const offset = Number(/with offset (\d+)/.exec(long)[1]);
  const all = Array.from({ length: 20_000 }, (_, n) => `${n + 1}\n`).join("");
  expect(await call("read_command_output", { sandbox, command_id: idIn(long), offset })).toContain(
    `\n${all.slice(offset, offset + 1000)}`,
  );

  await call("destroy_sandbox", { sandbox });
  expect((await call("list_sandboxes")).match(/"id":"\w+"/g)).toEqual([`"id":"${copy}"`]);
});

test("a sandbox from a template sleeps when it is idle, and has only the server's openings", async () => {
  const { call } = await modelOver(onStdio(node.socket, ["--allow-domain", "api.test"]));
  const flags = ["--ttl", "1h", "--ttl-action", "destroy", "--allow-domain", "other.test"];
  await cli.barista("run", "--name", "brief", ...flags, "tiny", "--", "sleep", "1000");
  await cli.barista("template", "create", "brief", "brief");
  expect(await node.get(idIn(await call("create_sandbox", { template: "brief" })))).toMatchObject({
    policy: { ttlAction: TtlAction.PAUSE },
    spec: { network: { allowDomains: ["api.test"] } },
  });
});

test("a model reaches only its own sandboxes and nothing of the host, and what destroys is marked", async () => {
  const { client, call, refusal } = await modelOver(onStdio(node.socket, SETTINGS));
  await cli.barista("create", "--name", "theirs", "tiny", "--", "true");
  expect(await refusal("destroy_sandbox", { sandbox: "theirs" })).toContain("Call list_sandboxes");
  expect(await call("list_sandboxes")).toContain("There are no sandboxes");
  expect(await refusal("create_sandbox", { image: await busyboxImage() })).toMatch(/host|path/);
  const folder = await mkdtemp("/var/tmp/barista-test-folder-");
  onTestFinished(() => remove(folder));
  await cli.barista(
    "run",
    "--name",
    "mounting",
    "-v",
    `${folder}:/host`,
    "tiny",
    "--",
    "sleep",
    "1000",
  );
  await cli.barista("template", "create", "mounting", "mounting");
  expect(await refusal("create_sandbox", { template: "mounting" })).toContain("may mount a folder");
  const { tools } = await client.listTools();
  expect(
    tools
      .filter((it) => it.annotations.destructiveHint)
      .map((it) => it.name)
      .sort(),
  ).toEqual([
    "destroy_sandbox",
    "edit_file",
    "kill_command",
    "rollback",
    "run_command",
    "write_file",
  ]);

  const url = await serveHttp();
  const [first, second] = [
    await modelOver(await onHttp("first", url)),
    await modelOver(await onHttp("second", url)),
  ];
  const sandbox = idIn(await first.call("create_sandbox", { memory_mib: 256 }));
  expect(await second.refusal("run_command", { sandbox, command: "true" })).toContain(
    "There is no sandbox",
  );
  const statusWith = async (headers: object) =>
    (await fetch(url, { method: "POST", headers })).status;
  const given = [{}, { authorization: "Bearer e2b_00" }, { origin: "http://page.test" }];
  expect(await Promise.all(given.map(statusWith))).toEqual([401, 401, 403]);
});
