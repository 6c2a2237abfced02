import { createHash, randomBytes } from "node:crypto";
import { Sandbox } from "e2b";
import { beforeAll, expect, test } from "vitest";
import { eventually } from "../support/driver.js";
import { e2bNode, failure, sh } from "./support.js";

const { node, url } = await e2bNode();
let sandbox: Sandbox;
let commands: Sandbox["commands"];
let pty: Sandbox["pty"];
let files: Sandbox["files"];
beforeAll(async () => {
  sandbox = await Sandbox.create({ envs: { A: "sandbox", B: "sandbox" }, timeoutMs: 3_600_000 });
  ({ commands, pty, files } = sandbox);
});

const background = { background: true } as const;

const isListed = async (pid: number) => (await commands.list()).some((it) => it.pid === pid);

test("a command gives its output as it comes, and its exit code", async () => {
  const seen = { stdout: [], stderr: [] };
  const result = await commands.run("printf 'é\\n'; printf err >&2", {
    onStdout: (text) => void seen.stdout.push(text),
    onStderr: (text) => void seen.stderr.push(text),
  });
  expect(result).toEqual({ exitCode: 0, stdout: "é\n", stderr: "err", error: undefined });
  expect([seen.stdout.join(""), seen.stderr.join("")]).toEqual(["é\n", "err"]);
  await expect(commands.run("echo no; exit 3")).rejects.toMatchObject({
    name: "CommandExitError",
    message: "exit status 3",
    exitCode: 3,
    stdout: "no\n",
  });
});

test("output beyond what the guest holds arrives whole", async () => {
  const { stdout } = await commands.run("yes 123456789 | head -c 6000000");
  expect(stdout === "123456789\n".repeat(600_000)).toBe(true);
});

test("a command takes variables, a folder and a user, all as plain text", async () => {
  const odd = `$(id) "'\\ \n é`;
  const { stdout } = await commands.run('printf "%s" "$A|$B|$E2B_SANDBOX"', { envs: { B: odd } });
  expect(stdout).toBe(`sandbox|${odd}|true`);
  const who = "echo $(id -u) $USER $HOME $PWD";
  expect(await sh(sandbox, who)).toBe("0 root /root /root");
  expect(await sh(sandbox, who, { user: "app" })).toBe("1000 app /home/app /home/app");
  await files.makeDir("/root/a $b");
  expect(await sh(sandbox, "pwd", { cwd: "~/a $b" })).toBe("/root/a $b");

  expect(await failure(sh(sandbox, "true", { cwd: "/none" }))).toMatch(
    /^InvalidArgumentError.*no working directory \/none/,
  );
  expect(await failure(sh(sandbox, "true", { user: "user" }))).toMatch(
    /^InvalidArgumentError.*has no user "user"/,
  );
});

test("input is closed unless it is asked for, and then takes data in calls or as a stream", async () => {
  expect(await sh(sandbox, "cat")).toBe("");
  const closed = await commands.run("sleep 1000", background);
  expect(await failure(closed.sendStdin("x"))).toMatch(/input is closed/);
  await closed.kill();

  const data = randomBytes(3 << 20);
  const summing = await commands.run("sha1sum", { ...background, stdin: true });
  await commands.sendStdin(summing.pid, data);
  const input = commands.streamInput(summing.pid);
  await input.send("a");
  await input.send("b");
  await input.close();
  await commands.closeStdin(summing.pid);
  expect((await summing.wait()).stdout).toContain(
    createHash("sha1").update(data).update("ab").digest("hex"),
  );
});

test("one call gives a command 12 MB of input, and not 13", async () => {
  const counting = await commands.run("wc -c", { ...background, stdin: true, timeoutMs: 0 });
  expect(await failure(counting.sendStdin(Buffer.alloc(13e6)))).toMatch(/larger than/);
  await counting.sendStdin(Buffer.alloc(12e6), { requestTimeoutMs: 300_000 });
  await counting.closeStdin();
  expect((await counting.wait()).stdout).toBe("12000000\n");
});

test("a background command is listed, joined from now on, and killed", async () => {
  const line = "echo old; cat";
  const options = { envs: { C: "1" }, cwd: "/tmp" };
  const first = await commands.run(line, { ...background, ...options, stdin: true });
  const { pid } = first;
  await eventually(() => first.stdout === "old\n");
  expect(await commands.list()).toContainEqual({
    pid,
    cmd: "/bin/bash",
    args: ["-l", "-c", line],
    ...options,
  });

  const second = await commands.connect(pid);
  await second.sendStdin("new\n");
  await eventually(() => first.stdout === "old\nnew\n" && second.stdout.endsWith("new\n"));
  expect(second.stdout).toBe("new\n");

  expect(await commands.kill(pid)).toBe(true);
  for (const it of [first, second]) {
    await expect(it.wait()).rejects.toMatchObject({ exitCode: -1, error: "signal: SIGKILL" });
  }
  expect(await isListed(pid)).toBe(false);
  expect(await commands.kill(pid)).toBe(false);
  await expect((await commands.connect(pid)).wait()).rejects.toMatchObject({ exitCode: -1 });
  expect(await failure(commands.connect(99_999))).toMatch(/^NotFoundError/);
  expect(await failure(commands.sendStdin(pid, "x"))).toMatch(/^NotFoundError/);
  expect(await failure(commands.streamInput(pid).close())).toMatch(/^NotFoundError/);
});

test("a command whose client has left runs to its end, however much it prints", async () => {
  const line = "read go; yes | head -c 6000000; touch /tmp/finished";
  const left = await commands.run(line, { ...background, stdin: true, timeoutMs: 0 });
  await left.disconnect();
  const running = { instanceId: sandbox.sandboxId, pid: left.pid };
  await eventually(async () => (await node.api.listProcesses(running)).processes[0].clients === 0);
  await commands.sendStdin(left.pid, "\n");
  expect(await eventually(() => files.exists("/tmp/finished"))).toBe(true);
});

test("the timeout ends the call and kills the command", async () => {
  const line = "sleep 1001";
  expect(await failure(commands.run(line, { timeoutMs: 1500 }))).toMatch(
    /^TimeoutError.*timeoutMs/,
  );
  await eventually(async () => (await commands.list()).every(({ args }) => !args.includes(line)));
});

test("a silent command's stream carries pings as often as its client asks", async () => {
  const message = Buffer.from(JSON.stringify({ process: { cmd: "sleep", args: ["1000"] } }));
  const response = await fetch(`${url}/process.Process/Start`, {
    method: "POST",
    headers: {
      "content-type": "application/connect+json",
      "keepalive-ping-interval": "1",
      "e2b-sandbox-id": sandbox.sandboxId,
      "x-access-token": sandbox.envdAccessToken,
    },
    body: Buffer.concat([Buffer.of(0, 0, 0, 0, message.length), message]),
  });
  let seen = "";
  for await (const chunk of response.body) {
    seen += Buffer.from(chunk);
    if (seen.includes("keepalive")) break;
  }
  expect(seen).toMatch(/"start".*"keepalive"/s);
});

test("a terminal is typed in, resized, joined and killed", async () => {
  let screen = "";
  const onData = (data: Uint8Array) => {
    screen += Buffer.from(data);
  };
  const shown = (text: string) => eventually(() => screen.includes(text));
  const first = await pty.create({ cols: 80, rows: 24, onData, user: "app", cwd: "/tmp" });
  const { pid } = first;
  await pty.sendInput(pid, Buffer.from("echo $(stty size) $TERM $(id -u) $PWD\n"));
  await shown("24 80 xterm-256color 1000 /tmp");
  await first.disconnect();

  await pty.resize(pid, { cols: 100, rows: 30 });
  const second = await pty.connect(pid, { onData });
  const input = pty.streamInput(pid);
  await input.send("stty size\n");
  await shown("30 100");
  await input.send("exit 5\n");
  await input.close();
  await expect(second.wait()).rejects.toMatchObject({ exitCode: 5 });

  const other = await pty.create({ cols: 80, rows: 24, onData });
  expect(await pty.kill(other.pid)).toBe(true);
  await expect(other.wait()).rejects.toMatchObject({ exitCode: -1 });
  expect(await pty.kill(other.pid)).toBe(false);
  expect(await failure(pty.resize(other.pid, { cols: 1, rows: 1 }))).toMatch(/^NotFoundError/);
});
