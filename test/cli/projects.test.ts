// A small team on one node: each developer has a key, and none is root.
import { createHmac } from "node:crypto";
import { chmod, mkdir, readFile, stat, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { Sandbox, Secret, Template, Volume } from "e2b";
import { expect, onTestFinished, test } from "vitest";
import { ROUTES } from "../../src/e2b/control/routes.js";
import { run } from "../../src/host/programs.js";
import { e2bNode } from "../e2b/support.js";
import { busyboxImage } from "../support/images.js";
import { CLI } from "../support/node.js";
import { admitOnly, startRegistry } from "../support/registry.js";
import { freePort } from "../support/s3.js";
import { AS_NOBODY, cliFor, Launched } from "./cli.js";

const { node, url, visit } = await e2bNode({ args: ["--listen", `127.0.0.1:${freePort()}`] });
const admin = cliFor(node.socket);
const image = await busyboxImage();
const keyFor = (project: string, name: string, ...flags: string[]) =>
  admin.barista("--project", project, "key", "create", name, ...flags);

async function developer(project: string, name: string, ...flags: string[]) {
  const key = await keyFor(project, name, ...flags);
  const home = join(node.dir, `${project}-${name}`);
  await mkdir(home);
  await chmod(home, 0o777);
  const start = (args: string[]) =>
    new Launched([...AS_NOBODY, CLI, ...args], { env: { XDG_CONFIG_HOME: home } });
  expect(await start(["login", node.addresses[1]]).finish(`${key}\r\n`)).toMatchObject({ code: 0 });
  const attempt = (...args: string[]) => start(args).finish();
  async function barista(...args: string[]) {
    const { code, stdout, stderr } = await attempt(...args);
    if (code !== 0) throw new Error(`barista ${args.join(" ")} exited with ${code}: ${stderr}`);
    return stdout.trim();
  }
  const json = async (...args: string[]) => JSON.parse(await barista("--json", ...args));
  return { key, home, attempt, barista, json };
}

const [red, blue] = [await developer("red", "dev"), await developer("blue", "dev")];
const digest = await red.barista("pull", image, "--as", "base");
const id = await red.barista("run", "--name", "box", "-l", "team=a", "-p", "8000", "base");

test("a developer who is not root works with a saved login and an image of their own", async () => {
  expect(await red.barista("exec", "box", "echo", "hello")).toBe("hello");
  expect((await stat(join(red.home, "barista/login.json"))).mode & 0o777).toBe(0o600);
  expect(await red.json("checkpoint", "box")).toMatchObject({ requested_by: "key dev" });
  expect(await admin.barista("ls")).toContain(id);
  const found = await run("sh", [
    "-c",
    'grep -lF -e "$0" "$1"/journal.db* || true',
    red.key,
    node.dataDir,
  ]);
  expect(found + node.log).not.toContain(red.key.slice(4));
  expect(found).toBe("");
});

test("an archive of `docker save` is sent too, and one that is broken is named", async () => {
  const archive = `docker-archive:${join(node.dir, "saved.tar")}`;
  await run("skopeo", ["copy", "--quiet", image, archive]);
  expect(await red.barista("pull", archive)).toMatch(/^sha256:/);
  await writeFile(join(node.dir, "cut.tar"), "no archive");
  const { code, stderr } = await red.attempt("pull", `oci-archive:${node.dir}/cut.tar`);
  expect([code === 0, stderr]).toEqual([false, expect.stringContaining("not a whole tar")]);
  expect((await red.attempt("pull", "--on-node", image)).stderr).toContain("--grant host-paths");
});

test("another project sees none of it, and cannot run its image by name or digest", async () => {
  expect([await blue.json("ls"), await blue.json("images")]).toEqual([[], []]);
  for (const args of [
    ["get", id],
    ["exec", "box", "true"],
    ["run", digest],
  ])
    expect((await blue.attempt(...args)).code, String(args)).not.toBe(0);
  // Its manifest and its configuration, without the layer.
  const hollow = join(node.dir, "hollow");
  await run("sh", [
    "-c",
    'cp -r "$0" "$1"; find "$1" -size +100k -delete',
    image.split(":")[1],
    hollow,
  ]);
  expect((await blue.attempt("pull", `oci:${hollow}:latest`)).code).not.toBe(0);
  expect((await blue.attempt("--project", "red", "ls")).stderr).toContain(
    "is for the project blue",
  );
  expect([await blue.json("ls"), await blue.json("images")]).toEqual([[], []]);
  expect(await blue.barista("pull", image)).toBe(digest);
});

test("the node's registry login and a private registry each take a grant", async () => {
  const registry = await startRegistry();
  onTestFinished(registry.stop);
  const pushed = await registry.push(image, "private:1");
  registry.gate = admitOnly("node:password");
  const auths = { [registry.address]: { auth: btoa("node:password") } };
  await writeFile(join(node.dir, "config.json"), JSON.stringify({ auths }));
  const env = { DOCKER_CONFIG: node.dir };
  const port = node.addresses[1];
  await node.restart("SIGTERM", { ...node.settings, env, args: ["--listen", port] });

  const near = ["--grant", "private-network"];
  const anonymous = await developer("green", "near", ...near);
  const trusted = await developer("green", "trusted", ...near, "--grant", "registry-login");
  expect((await blue.attempt("pull", pushed.image)).stderr).toContain("--grant private-network");
  expect((await anonymous.attempt("pull", pushed.image)).code).not.toBe(0);
  expect(await trusted.barista("pull", pushed.image)).toBe(pushed.digest);
});

test("a full key opens its own project's ports at the gateway, and no other key does", async () => {
  await red.barista("exec", "box", "httpd", "-p", "8000", "-h", "/etc");
  const statusWith = async (key?: string) => {
    const headers = key ? { authorization: `Bearer ${key}` } : {};
    return (await visit(`8000-${id}.localhost`, headers, "/passwd")).status;
  };
  const reader = await keyFor("red", "reader", "--read-only");
  const statuses = await Promise.all([red.key, blue.key, reader, undefined].map(statusWith));
  expect(statuses).toEqual([200, 401, 401, 401]);
});

test("no route of E2B's API shows or changes another project's sandbox", async () => {
  const sandbox = await Sandbox.create({ apiKey: red.key });
  expect((await sandbox.commands.run("echo hello")).stdout).toBe("hello\n");
  const { snapshotId } = await sandbox.createSnapshot();
  const reader = await keyFor("red", "e2b-reader", "--read-only");
  const ofRed = { apiKey: red.key };
  await Volume.create("reds", ofRed);
  await Secret.create("reds", "value", ofRed);
  const { buildId } = await Template.build(Template().fromTemplate("base"), "reds", ofRed);
  /** A request for one of red's things. */
  const BODIES = {
    "/sandboxes": { templateID: snapshotId },
    "/sandboxes/ID/(connect|timeout|fork)": { timeout: 60 },
    "/secrets/ID": { value: "other" },
    "POST /templates/tags": { target: "reds", tags: ["a"] },
    "DELETE /templates/tags": { name: "reds", tags: ["default"] },
  };
  const ask = async (route: string, key: string) => {
    const [method, pattern] = route.split(" ");
    const target = pattern.startsWith("/sandboxes") ? sandbox.sandboxId : "reds";
    const query = pattern.startsWith("/volumecontent") ? "?path=/a" : "";
    const path = pattern.replace("ID", target).replace("PART", buildId) + query;
    const [, fields = {}] =
      Object.entries(BODIES).find(([it]) => RegExp(`${it}$`).test(route)) ?? [];
    const headers = { "x-api-key": key, "content-type": "application/json" };
    const options = { method, headers, ...(method !== "GET" && { body: JSON.stringify(fields) }) };
    const reply = await fetch(url + path, options);
    return { status: reply.status, text: await reply.text() };
  };
  /** These name nothing that exists, and make something in the caller's own project. */
  const MAKES = /^POST \/(templates|secrets|volumes)$|\/files\/PART$/;
  const nodeKey = (await readFile(join(node.dataDir, "e2b-key"), "utf8")).trim();
  const derived = createHmac("sha256", nodeKey).update(sandbox.sandboxId).digest("hex");
  const headers = { "e2b-sandbox-id": sandbox.sandboxId, "x-access-token": derived };
  expect((await fetch(`${url}/health`, { headers })).status).toBe(401);
  for (const route of Object.keys(ROUTES)) {
    const isListing = /^GET \/\w+$/.test(route);
    for (const key of MAKES.test(route) ? [] : [blue.key, nodeKey]) {
      const expected = isListing ? { status: 200, text: "[]" } : { status: 404 };
      expect(await ask(route, key), route).toMatchObject(expected);
    }
    const { status, text } = await ask(route, reader);
    // A volume's files are read in an instance, which a read-only key cannot make.
    const mayRead = route.startsWith("GET") && !route.includes("volumecontent");
    expect(status < 300 ? "served" : status, route).toBe(mayRead ? "served" : 403);
    expect(text, route).not.toMatch(/AccessToken":"/);
    if (isListing) expect(text).not.toBe("[]");
  }
  expect(await sandbox.isRunning()).toBe(true);
  await sandbox.kill();
});

test("processor time lasts across a pause and a destroy, and snapshots count", async () => {
  const cpuOfTeam = async () =>
    (await red.json("usage", "--by", "team")).find((it) => it.label_value === "a").cpu_seconds;
  const stats = async () => (await node.api.getStats({ instanceId: id })).instances[0].usage;
  await red.barista("exec", "box", "sh", "-c", "i=0; while [ $((i += 1)) -lt 200000 ]; do :; done");
  const before = await stats();
  await red.barista("pause", "box");
  const paused = await stats();
  expect(paused.cpuSeconds).toBeGreaterThanOrEqual(before.cpuSeconds);
  expect(paused.snapshotBytes).toBeGreaterThan(before.snapshotBytes);
  await red.barista("resume", "box");
  expect((await stats()).cpuSeconds).toBeGreaterThan(paused.cpuSeconds);
  await red.barista("destroy", "box");
  expect(await cpuOfTeam()).toBeGreaterThan(paused.cpuSeconds);
  expect(await blue.barista("usage")).not.toContain("red");
});

test("only the administrator sets a quota, and a revoked key is refused", async () => {
  expect((await red.attempt("quota", "--instances", "9")).stderr).toContain("administrator");
  const setQuota = async (...args: string[]) =>
    (await admin.json("--project", "red", "quota", ...args)).quota;
  await setQuota("--mem-mib", "9000", "--disk-mib", "none");
  expect(await setQuota("--instances", "0")).toEqual({
    instances: 0,
    mem_mib: 9000,
    disk_mib: null,
  });
  expect((await red.attempt("run", "base")).stderr).toContain("quota of 0 instances");
  await admin.barista("--project", "red", "key", "rm", "dev");
  expect((await red.attempt("ls")).stderr).toContain("was revoked");
  await blue.barista("ls");
  await red.barista("logout");
  await expect(stat(join(red.home, "barista/login.json"))).rejects.toThrow("ENOENT");
});
