// OpenSSH's own programs, and rsync, against an image that has no sshd.
import { randomBytes } from "node:crypto";
import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { beforeAll, expect, test } from "vitest";
import { run } from "../../src/host/programs.js";
import { folderWith } from "../builds/context.js";
import { eventually } from "../support/driver.js";
import { nodeForFile } from "../support/fixtures.js";
import { rsyncImage } from "../support/images.js";
import { cliFor, Launched, launch } from "./cli.js";

const node = await nodeForFile();
const { barista, attempt, env } = cliFor(node.socket);
const config = join(node.dir, "ssh-config");
const start = (program: string, ...args: string[]) =>
  new Launched([program, "-F", config, ...args]);
const BLOB = randomBytes(3 << 20);

let id: string;
beforeAll(async () => {
  id = await barista("run", "--name", "box", "--mem-mib", "256", await rsyncImage());
  await writeFile(config, await barista("ssh-config"));
});

test("a command has its input, both outputs, its exit code and its user, and wakes the instance", async () => {
  await node.pause(id);
  const line = "cat; echo $USER $PWD >&2; exit 7";
  expect(await launch(["ssh", "app@box", line], { env }).finish("in")).toEqual({
    code: 7,
    stdout: "in",
    stderr: "app /home/app\n",
  });
  expect((await attempt("ssh", "nothing")).stderr).toContain("nothing");
  expect(await start("ssh", "nobody@box.barista", "true").finish()).toMatchObject({
    code: 126,
    stderr: expect.stringContaining("nobody"),
  });
});

test("a terminal outlasts a pause", async () => {
  const shell = start("ssh", "-tt", "box.barista");
  shell.child.stdin.write("kept=$((6 * 7)); tty\n");
  await shell.printed(/\/dev\/pts/);
  await node.pause(id);
  await node.resume(id);
  shell.child.stdin.write("echo is $kept; exit 3\n");
  expect(await shell.outcome).toMatchObject({ code: 3, stdout: expect.stringContaining("is 42") });
});

test("scp, sftp and rsync carry files both ways", async () => {
  const folder = await folderWith(node.dir, { "tree/a b": "text", "tree/deep/blob": BLOB });
  const succeeds = async (launched: Launched, input = "") =>
    expect(await launched.finish(input)).toMatchObject({ code: 0, stderr: "" });
  await succeeds(start("scp", "-rp", join(folder, "tree"), "app@box.barista:"));
  expect(await node.sh(id, "stat -c %U /home/app/tree/deep/blob")).toBe("app");
  const batch = `cd /home/app/tree\nrename "a b" c\nchmod 600 c\nln -s c link\nget -r . ${folder}/got`;
  expect((await start("sftp", "-b", "-", "box.barista").finish(batch)).code).toBe(0);
  expect((await readFile(join(folder, "got/deep/blob"))).equals(BLOB)).toBe(true);

  const rsync = (...paths: string[]) =>
    new Launched(["rsync", "-a", "-e", `ssh -F ${config}`, ...paths]);
  await succeeds(rsync(join(folder, "tree/a b"), "box.barista:/home/app/tree/"));
  await succeeds(rsync("box.barista:/home/app/tree/", join(folder, "back")));
  expect(
    await run("sh", ["-c", 'cd "$0"; cat "a b" link; stat -c %a c', join(folder, "back")]),
  ).toBe("texttext600\n");
});

test("an editor's way in works: a script on stdin starts a server, which a SOCKS port then reaches", async () => {
  const session = start("ssh", "-T", "-D", "127.0.0.1:21080", "box.barista", "sh");
  session.child.stdin.write(
    "mkdir /www; echo served >/www/index.html; httpd -p 127.0.0.1:8000 -h /www; echo up\n",
  );
  await session.printed(/up/);
  const curl = [
    "-s",
    "--noproxy",
    "",
    "--socks5-hostname",
    "127.0.0.1:21080",
    "http://localhost:8000/",
  ];
  expect(await run("curl", curl)).toBe("served\n");
  expect((await session.finish()).code).toBe(0);
  await eventually(async () =>
    (await node.api.listProcesses({ instanceId: id })).processes.every((it) => it.exit),
  );
});
