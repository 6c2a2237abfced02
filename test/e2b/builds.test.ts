import { Sandbox, Template, waitForFile } from "e2b";
import { afterEach, expect, test } from "vitest";
import { folderWith } from "../builds/context.js";
import { cliFor } from "../cli/cli.js";
import { e2bNode, failure, sh } from "./support.js";

const { node } = await e2bNode();
afterEach(() => node.destroyAll());
const fileContextPath = await folderWith(node.dir, { "app/a.txt": "copied\n", "app/deep/b": "" });
const SMALL = { cpuCount: 1, memoryMB: 256 };

const recipe = () =>
  Template({ fileContextPath })
    .fromBaseImage()
    .setEnvs({ WORD: 'a "word"', LINES: "one\ntwo" })
    .setWorkdir("/srv")
    .copy("app", "app")
    .runCmd("echo building; head -c8 /dev/urandom | md5sum >stamp")
    .setStartCmd("sleep 1; echo $$ >/tmp/pid; exec sleep 1000", waitForFile("/tmp/pid"));

test("a template has its steps' files and its started process, and a rebuild comes from the cache", async () => {
  const logs = [];
  const onBuildLogs = ({ message }) => logs.push(message);
  expect(await Template.exists("my_app")).toBe(false);
  await Template.build(recipe(), "my_app", { ...SMALL, onBuildLogs });
  expect(logs).toContain("building");
  expect(await Template.exists("my_app")).toBe(true);

  const sandbox = await Sandbox.create("my_app");
  const line =
    'echo $USER $PWD $WORD "$LINES"; cat app/a.txt; stat -c %U app/deep/b; kill -0 $(cat /tmp/pid)';
  expect(await sh(sandbox, line)).toBe('user /srv a "word" one\ntwo\ncopied\nuser');
  expect(await sandbox.getInfo()).toMatchObject(SMALL);

  const { buildId } = await Template.build(recipe(), "my_app:v2", SMALL);
  await Template.assignTags("my_app:v2", ["stable"]);
  await Template.removeTags("my_app", "v2");
  expect(await Template.getTags("my_app")).toMatchObject([
    { tag: "default" },
    { tag: "stable", buildId },
  ]);
  expect(await sh(await Sandbox.create("my_app:stable"), "cat stamp")).toBe(
    await sh(sandbox, "cat stamp"),
  );
  expect(await failure(Sandbox.create("my_app:v2"))).toMatch(/404/);

  // Nothing of what ends an abandoned build passes to an instance that the CLI starts from the template.
  const [{ name }] = (await node.api.listTemplates({})).templates.filter((it) =>
    /^my/.test(it.name),
  );
  const { policy } = await node.get((await node.fork(name)).instanceId);
  expect([policy.ttlSeconds, policy.ttlAction, policy.deadline]).toEqual([0n, 0, undefined]);
});

test("a template that is built on another has its start command", async () => {
  await Template.build(Template().fromTemplate("my_app"), "on-top", SMALL);
  expect(await sh(await Sandbox.create("on-top"), "cat /proc/$(cat /tmp/pid)/comm; pwd")).toBe(
    "sleep\n/srv",
  );
});

test("a step that fails says why, and leaves nothing", async () => {
  const broken = Template().fromTemplate("my_app").runCmd("test -f stamp && exit 7");
  expect(await failure(Template.build(broken, "broken", SMALL))).toMatch(
    /^BuildError: The command ended with 7/,
  );
  expect(await Template.exists("broken")).toBe(false);
  expect(await cliFor(node.socket).json("ls")).toEqual([]);
});
