import { once } from "node:events";
import { readFileSync } from "node:fs";
import { chmod, mkdtemp, writeFile } from "node:fs/promises";
import { type AddressInfo, createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, expect, onTestFinished, test } from "vitest";
import { remove } from "../../src/host/files.js";
import { CLI } from "../support/node.js";
import { AS_NOBODY, Launched, launch } from "./cli.js";

const dir = await mkdtemp(join(tmpdir(), "barista-cli-"));
const env = { BARISTA_NODE: join(dir, "absent.sock") };
const barista = (...args: string[]) => launch(args, { env }).finish();
const asNobody = (...args: string[]) =>
  new Launched([...AS_NOBODY, process.execPath, CLI, ...args], { env }).finish();

afterAll(() => remove(dir));

test.each([["ls"], ["events"], ["run", "app"], ["exec", "box", "true"]])(
  "with no node running, %s says how to start one",
  async (...args) => {
    const { code, stdout, stderr } = await barista(...args);
    expect([code, stdout]).toEqual([1, ""]);
    expect(stderr).toContain(`No node is running at ${env.BARISTA_NODE}`);
    expect(stderr).toContain("sudo barista serve");
  },
);

test("under --json a failure is one line of JSON on stderr", async () => {
  const { code, stdout, stderr } = await barista("ls", "--json");
  expect([code, stdout]).toEqual([1, ""]);
  expect(JSON.parse(stderr)).toEqual({
    error: expect.stringContaining("No node is running"),
    reason: "ERROR_REASON_UNSPECIFIED",
    code: "Unavailable",
  });
});

test("a socket that the user may not open calls for sudo", async () => {
  const path = join(dir, "private.sock");
  const server = createServer().listen(path);
  onTestFinished(() => void server.close());
  await once(server, "listening");
  await chmod(path, 0o600);
  const { code, stderr } = await asNobody("--node", path, "ls");
  expect(code).toBe(1);
  expect(stderr).toContain(`may not open ${path}. Run this with sudo`);
});

test("a server that is no node is named as the trouble", async () => {
  const server = createServer((socket) => socket.resume().end("SSH-2.0\r\n")).listen(
    0,
    "127.0.0.1",
  );
  onTestFinished(() => void server.close());
  await once(server, "listening");
  const address = `127.0.0.1:${(server.address() as AddressInfo).port}`;
  const { code, stderr } = await barista("ls", "--node", address);
  expect(code).toBe(1);
  expect(stderr).toContain(`The connection to ${address} failed`);
});

test.each([
  ["serve", "--data-dir", join(dir, "data"), "--listen", join(dir, "node.sock")],
  ["demo"],
  ["setup"],
  ["doctor"],
])("without root, %s calls for sudo", async (...args) => {
  const { code, stdout, stderr } = await asNobody(...args);
  expect(code).not.toBe(0);
  expect(stdout + stderr).toContain(`sudo barista ${args[0]}`);
});

test.each([
  [[], "Usage:"],
  [["paus", "box"], "Did you mean pause?"],
  [["pause"], "Name an instance"],
  [["python-stubs", ""], "Name a folder"],
  [["destroy", "-l", ""], "KEY=VALUE"],
  [["destroy", "box", "-l", "team=a"], "not both"],
  [["rollback", "box", ""], "It is empty"],
  [["stats", ""], "It is empty"],
  [["resume", "box", "--snapshot", ""], "It is empty"],
  [["pause", "box", "--disk-only", "--require-memory"], "cannot be used with"],
  [["update", "box"], "something to change"],
  [["run", "--ttl", "1h30", "app"], "such as 90s or 1h30m"],
  [["run", "--ttl", "1m", "app", "--ttl-seconds", "5"], "--ttl"],
  [["cp", "here", "./odd:name"], "INSTANCE:/path"],
  [["cp", "one:/a", "other:/b"], "INSTANCE:/path"],
  [["create"], "Name an image"],
  [["run", "--mem-mib", "2G", "app"], "without a unit"],
  [["run", "app", "--allow-host", "70000"], "from 1 to 65535"],
  [["run", "app", "--verbose"], "put -- before it"],
  [["run", "--entrypoint", "", "app"], "give a command"],
  [["exec", "box", "--"], "Give a command"],
  [["exec", "--tty", "box", "sh"], "true or false"],
  [["ls", "--node", "nowhere"], "is not an address"],
  [["serve", "--listen", "7070"], "is not an address"],
  [["ls", "--token-file", join(dir, "absent")], "token cannot be read"],
])("%j is a usage error", async (args, advice) => {
  const { code, stdout, stderr } = await barista(...args);
  expect([code, stdout]).toEqual([2, ""]);
  expect(stderr).toContain(advice);
});

test.each([["--help"], ["help", "run"], ["exec", "box", "--help"]])(
  "%s prints the usage and succeeds",
  async (...args) => {
    const { code, stdout } = await barista(...args);
    expect([code, stdout]).toEqual([0, expect.stringContaining("Usage: barista")]);
  },
);

test("a client verb loads nothing of the server", async () => {
  const hooks = join(dir, "hooks.mjs");
  await writeFile(
    hooks,
    `import { writeSync } from "node:fs";
     export const load = (url, context, next) => (writeSync(1, url + "\\n"), next(url, context));`,
  );
  const command = [process.execPath, "--no-warnings", "--loader", hooks, CLI, "ls"];
  const { stdout } = await new Launched(command, { env }).finish();
  const loaded = stdout.split("\n").filter((url) => url.startsWith("file:"));
  // The bundler heads each part of a chunk with the path of its source.
  const code = loaded.map((url) => readFileSync(new URL(url), "utf8")).join("\n");
  const folders = new Set(code.match(/(?<=^\/\/ src\/)\w+/gm));
  expect([...folders].sort()).toEqual(["cli", "client", "core", "gen", "sdk"]);
});
