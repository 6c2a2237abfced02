import { spawn } from "node:child_process";
import { createHash, randomBytes } from "node:crypto";
import { dirname } from "node:path";
import { pipeline } from "node:stream/promises";
import { beforeAll, expect, test } from "vitest";
import { run } from "../../src/host/programs.js";
import { eventually } from "../support/driver.js";
import { LARGE_MIB } from "../support/extent.js";
import { nodeForFile } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { CLI } from "../support/node.js";
import { cliFor, Launched, launch } from "./cli.js";

const node = await nodeForFile();
const { env, attempt, barista, json } = cliFor(node.socket);
const BARISTA = '"$NODE" "$CLI"';
const shellEnv = { ...env, NODE: process.execPath, CLI, SHELL: "/bin/sh", TERM: "vt220" };

const inBash = (line: string) => new Launched(["bash", "-c", line], { env: shellEnv });
/** Runs a shell line on a real terminal, whose keyboard is the stdin of the result. */
const onTerminal = (line: string) =>
  new Launched(["script", "--quiet", "--return", "--command", line, "/dev/null"], {
    env: shellEnv,
  });

beforeAll(async () => {
  await barista("run", "--name", "box", await busyboxImage());
});

test("exec keeps stdout and stderr apart, and exits with the command's code", async () => {
  const outcome = await attempt("exec", "box", "--", "sh", "-c", "echo out; echo err >&2; exit 42");
  expect(outcome).toEqual({ code: 42, stdout: "out\n", stderr: "err\n" });
});

test("a command that a signal ends gives 128 plus the signal", async () => {
  expect((await attempt("exec", "box", "--", "sh", "-c", "kill -TERM $$")).code).toBe(143);
});

test("a missing program is named", async () => {
  const { code, stderr } = await attempt("exec", "box", "no-such-program");
  expect(code).not.toBe(0);
  expect(stderr).toContain("no-such-program");
});

test("options may follow the instance, and the command's own are left to it", async () => {
  const line = 'echo "$A $PWD $(id -un)" "$@"';
  const options = ["-e", "A=1", "box", "-w", "/etc", "-u", "app", "--tty", "false"];
  expect(
    await barista("exec", ...options, "sh", "-c", line, "sh", "-t", "--json", "--", "-V"),
  ).toBe("1 /etc app -t --json -- -V");
});

test(`${LARGE_MIB} MiB pass through unchanged, both ways at once`, async () => {
  const cat = spawn(process.execPath, [CLI, "exec", "box", "--", "dd", "bs=256k"], {
    env: { ...process.env, ...env },
  });
  const [sent, received] = [createHash("sha1"), createHash("sha1")];
  const noise = randomBytes(2 << 20);
  function* mebibytes() {
    for (let mib = 0; mib < LARGE_MIB; mib++) {
      const chunk = noise.subarray(mib * 1021, mib * 1021 + (1 << 20));
      sent.update(chunk);
      yield chunk;
    }
  }
  await Promise.all([pipeline(mebibytes, cat.stdin), pipeline(cat.stdout, received)]);
  expect(received.digest("hex")).toBe(sent.digest("hex"));
});

test("exec ends with its command, whether stdin is silent or endless", async () => {
  expect((await launch(["exec", "box", "true"], { env }).outcome).code).toBe(0);
  const endless = await inBash(`yes | ${BARISTA} exec box -- sh -c 'sleep 1; exit 5'`).finish();
  expect(endless).toEqual({ code: 5, stdout: "", stderr: "" });
});

test("a reader that goes away ends the command, without a complaint", async () => {
  const line = `${BARISTA} exec box yes unread | head -n 1; exit $PIPESTATUS`;
  expect(await inBash(line).finish()).toEqual({ code: 141, stdout: "unread\n", stderr: "" });
  await eventually(async () => !(await node.sh("box", "ps")).includes("unread"));
});

test("--tty true gives a terminal even to a script", async () => {
  expect(await barista("exec", "box", "--tty", "true", "--", "stty", "size")).toContain("24 80\r");
});

test("a terminal is used when there is one, unless the output is captured", async () => {
  const probe = `${BARISTA} exec box -- sh -c 'test -t 1 && echo $TERM || echo pipe'`;
  const { stdout } = await onTerminal(`${probe}; echo "captured $(${probe})"`).outcome;
  expect(stdout).toBe("vt220\r\ncaptured pipe\r\n");
});

test("without a terminal, the keyboard is forwarded only with -i", async () => {
  const read = `--tty false box -- sh -c 'echo reading$0; read word; echo "got [$word]"'`;
  const terminal = onTerminal(`${BARISTA} exec ${read} 1; ${BARISTA} exec -i ${read} 2`);
  await terminal.printed(/reading2/);
  terminal.child.stdin.write("typed\r");
  expect((await terminal.outcome).stdout).toMatch(/got \[\].*got \[typed\]/s);
});

test("a shell gets the size, each resize and Ctrl-C, and the terminal is restored", async () => {
  const terminal = onTerminal(
    `tty; stty rows 30 cols 100; before=$(stty -g); ${BARISTA} shell box
     echo "exit $?"; [ "$before" = "$(stty -g)" ] && echo restored`,
  );
  const type = (keys: string) => terminal.child.stdin.write(keys);
  await terminal.printed(/# /);
  // As one job, since a Ctrl-C that comes between two jobs of a loop can be lost.
  type("sh -c 'while :; do stty size; sleep 0.1; done'\r");
  await terminal.printed(/30 100/);
  await run("stty", ["-F", await terminal.printed(/\/dev\/pts\/\d+/), "rows", "41", "cols", "132"]);
  await terminal.printed(/41 132/);
  type("\x03");
  await terminal.printed(/41 132.*# /s);
  type("exit 9\r");
  expect((await terminal.outcome).stdout).toMatch(/exit 9\r\nrestored/);
});

test("an editor in a shell carries on across a checkpoint, a pause, a restart and a new client", async () => {
  const id = await barista("run", await busyboxImage());
  const terminal = onTerminal(`${BARISTA} shell ${id}; echo "left with $?"`);
  const type = (keys: string) => terminal.child.stdin.write(keys);
  await terminal.printed(/# /);
  type("vi /note\r");
  await terminal.printed(/\/note.*1\/1/s);
  type("ione ");
  await node.checkpoint(id);
  type("two ");
  await node.pause(id);
  type("three ");
  await node.resume(id);
  await node.kill("SIGKILL");
  type("four\r~five");
  await node.launch();
  await terminal.printed(/2\/2/);
  type("\r~d");
  const comeBack = await terminal.printed(/barista (attach \w+ \w+)\s+left with 0/);

  const second = onTerminal(`${BARISTA} ${comeBack}; echo "ended with $?"`);
  await second.printed(/3\/3/);
  // What follows an Escape at once would be read as a part of the same key.
  second.child.stdin.write("six\x1b");
  await second.printed(/- \/note \[Modified\] 3\/3/);
  second.child.stdin.write(":wq\r");
  await second.printed(/3L, \d+C.*# /s);
  second.child.stdin.write("exit 4\r");
  await second.printed(/ended with 4/);
  expect(await node.sh(id, "cat /note")).toBe("one two three four\n~five\nsix");
});

test("a detached command is listed, signalled, and its end fetched later", async () => {
  const line = 'trap "echo bye; exit 6" INT; echo hello; while :; do sleep 0.1; done';
  const id = await barista("exec", "-d", "box", "sh", "-c", line);
  const listed = async () => (await json("ps", "box")).find(({ process_id }) => process_id === id);
  await eventually(async () => (await listed()).output_bytes === 6);
  expect(await barista("ps", "box")).toMatch(new RegExp(`${id} +\\d+ +running .* sh -c trap`));
  await barista("kill", "box", id, "-s", "sigint");
  expect(await attempt("attach", "box", id)).toEqual({
    code: 6,
    stdout: "hello\nbye\n",
    stderr: "",
  });
  expect(await listed()).toBeUndefined();
});

test("a client passes Ctrl-C on, and one that is killed leaves its command waiting with all its output", async () => {
  const line =
    'trap "exit 8" INT; echo begun; until [ -e /tmp/go ]; do sleep 0.1; done; seq 900000';
  const [interrupted, killed] = [1, 2].map(() =>
    launch(["exec", "box", "sh", "-c", line], { env }),
  );
  await Promise.all([interrupted, killed].map((client) => client.printed(/begun/)));
  interrupted.child.kill("SIGINT");
  expect((await interrupted.outcome).code).toBe(8);
  killed.child.kill("SIGKILL");
  await killed.outcome;

  await node.sh("box", ": >/tmp/go");
  const waiting = await eventually(async () =>
    (await json("ps", "box")).find(({ output_bytes }) => output_bytes > 4 << 20),
  );
  expect(waiting.running).toBe(true);
  const numbers = Array.from({ length: 900_000 }, (_, at) => at + 1).join("\n");
  expect((await barista("attach", "box", waiting.process_id)) === `begun\n${numbers}`).toBe(true);
});

test("logs prints the output of a workload that has ended", async () => {
  const id = await barista("run", await busyboxImage(), "sh", "-c", "echo out; echo err >&2");
  expect(await barista("logs", "-f", id)).toBe("out\nerr");
});

test("a program that runs a command through the SDK exits without closing its client", async () => {
  const program = `import { Barista } from "barista/sdk";
    const box = await new Barista().connect("box");
    await (await box.spawn(["true"])).wait();
    console.log(JSON.stringify(await box.exec("tr a-z A-Z; exit 2", { input: "sdk" })));`;
  const command = [process.execPath, "--input-type=module", "--eval", program];
  const { stdout } = await new Launched(command, { env, cwd: dirname(CLI) }).finish();
  expect(JSON.parse(stdout)).toEqual({ exitCode: 2, stdout: "SDK", stderr: "" });
});
