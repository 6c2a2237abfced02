import { Sandbox, Secret } from "e2b";
import { afterAll, afterEach, expect, test } from "vitest";
import { startInternet } from "../egress/internet.js";
import { curlImage } from "../support/images.js";
import { e2bNode, failure, sh } from "./support.js";

const internet = await startInternet();
afterAll(internet.close);
const { node, addTemplate, visit } = await e2bNode({ hasBase: false, ...internet.nodeSettings });
await addTemplate("base", await curlImage());
afterEach(() => node.destroyAll());
const ALL = "0.0.0.0/0";

test("allowOut and denyOut hold, and updateNetwork replaces them at once", async () => {
  const network = { allowOut: ["api.test"], denyOut: [ALL] };
  const sandbox = await Sandbox.create({ network });
  expect((await sandbox.getInfo()).network).toMatchObject(network);
  const hosts = ["api.test", "other.test", internet.address];
  const reached = async () => {
    const line = `for host in ${hosts.join(" ")}; do curl -sf -m 5 http://$host/; done; true`;
    return (await sh(sandbox, line)).split("\n").filter(Boolean);
  };
  expect(await reached()).toEqual(["api.test"]);
  await sandbox.updateNetwork({ denyOut: ["203.0.113.0/24"], allowOut: [internet.address] });
  expect(await reached()).toEqual(hosts);
  await sandbox.updateNetwork({ denyOut: [internet.address] });
  expect(await reached()).toEqual([]);
  await sandbox.updateNetwork({});
  expect(await reached()).toEqual(hosts);
  expect(await failure(sandbox.updateNetwork({ allowOut: ["10.0.0.0/8"] }))).toMatch(
    /403.*not all on the internet/,
  );
});

test("a rule puts a secret into a header, and the sandbox never has it", async () => {
  const made = await Secret.create("model-key", "first", { metadata: { team: "a" } });
  expect(made).toMatchObject({ name: "model-key", version: 1, metadata: { team: "a" } });
  const headers = { authorization: `Bearer ${Secret.fill("model-key")}` };
  const sandbox = await Sandbox.create({
    network: { rules: { "api.test": [{ transform: { headers } }] } },
  });
  const sent = async () => {
    await sh(sandbox, "curl -sS https://api.test/");
    return internet.requests.at(-1)?.headers.authorization;
  };
  expect(await sent()).toBe("Bearer first");
  await Secret.update("model-key", "second");
  expect(await sent()).toBe("Bearer second");
  const shown = [
    await sh(sandbox, "env"),
    await sandbox.getInfo(),
    await Secret.list().nextItems(),
  ];
  expect(JSON.stringify(shown)).not.toContain("second");
  expect([await Secret.destroy(made.secretId), await Secret.exists("model-key")]).toEqual([
    true,
    false,
  ]);
});

test("maskRequestHost is the Host that the server sees, and a sandbox that is gone is 502 in E2B's form", async () => {
  const sandbox = await Sandbox.create({ network: { maskRequestHost: `localhost:\${PORT}` } });
  const script = String.raw`#!/bin/sh
    printf '\r\n%s' "$HTTP_HOST"`;
  await sandbox.files.write("/www/cgi-bin/host", script);
  await sh(sandbox, "chmod +x /www/cgi-bin/host; httpd -p 8000 -h /www");
  const host = sandbox.getHost(8000);
  expect((await visit(host, {}, "/cgi-bin/host")).body).toBe("localhost:8000");
  await sandbox.kill();
  const { status, body } = await visit(host);
  expect([status, JSON.parse(body)]).toEqual([
    502,
    { sandboxId: sandbox.sandboxId, message: "The sandbox was not found", code: 502 },
  ]);
});
