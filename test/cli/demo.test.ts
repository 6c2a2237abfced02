import { existsSync } from "node:fs";
import { mkdtemp, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { namesIn, readIfPresent, remove } from "../../src/host/files.js";
import { pollUntil } from "../../src/host/processes.js";
import { findRunsc } from "../../src/runtimes/runsc/binary.js";
import type { HostCheck } from "../../src/setup/check-host.js";
import { enterOwnNamespaces, host, withoutKvm } from "../network/support.js";
import { heldFor, parentOf } from "../support/host.js";
import { type Launched, launch } from "./cli.js";

const FOLDER = /in (\/var\/tmp\/\S+)\.\n/;
const INSTANCE = /Started (\w{26})/;

// The doctor asks the host's resolver, which must not be the machine's.
enterOwnNamespaces();
host("mount --bind /dev/null /etc/resolv.conf");

/** The processes that have this among their arguments. */
async function processesNaming(text: string): Promise<number[]> {
  const pids = (await namesIn("/proc")).map(Number).filter(Boolean);
  const commands = await Promise.all(pids.map((pid) => readIfPresent(`/proc/${pid}/cmdline`)));
  return pids.filter((_, at) => commands[at]?.includes(text));
}

async function expectNothingLeft(demo: Launched): Promise<void> {
  const dir = await demo.printed(FOLDER);
  const instanceId = await demo.printed(INSTANCE);
  expect(existsSync(dir)).toBe(false);
  expect(await processesNaming(dir)).toEqual([]);
  expect(heldFor(instanceId)).toEqual([]);
}

test("the demo's agent remembers across a pause in which nothing of it runs", async () => {
  const demo = launch(["demo"]);
  const { code, stdout, stderr } = await demo.finish();
  expect([code, stderr]).toEqual([0, ""]);
  const doorCode = await demo.printed(/The door code is (\w+)/);
  expect(stdout).toMatch(/[1-9]\d* processes, [1-9].*Paused in \d+ ms.* 0 processes, 0 MiB/s);
  expect(stdout).toMatch(new RegExp(`Resumed in \\d+ ms.*Agent: .*${doorCode}`, "s"));
  expect(stdout).not.toContain("degraded");
  await expectNothingLeft(demo);
});

test("Ctrl-C during the demo leaves nothing behind", async () => {
  const demo = launch(["demo"], { detached: true });
  await demo.printed(INSTANCE);
  process.kill(-Number(demo.child.pid), "SIGINT");
  const { code, stdout } = await demo.finish();
  expect(code).toBe(130);
  expect(stdout).not.toContain("remembered");
  await expectNothingLeft(demo);
});

test("a demo that is killed still cleans up", async () => {
  const demo = launch(["demo"]);
  await demo.printed(INSTANCE);
  demo.child.kill("SIGKILL");
  const dir = await demo.printed(FOLDER);
  await pollUntil("the folder to go", 120_000, async () => !existsSync(dir));
  await expectNothingLeft(demo);
});

test("a demo whose node dies fails, and still ends its sandbox", async () => {
  const demo = launch(["demo"]);
  await demo.printed(INSTANCE);
  const named = await processesNaming(`serve\0--data-dir\0${await demo.printed(FOLDER)}/`);
  // A child has the node's command line until its exec.
  const nodes = named.filter((pid) => parentOf(pid) && !named.includes(parentOf(pid)));
  expect(nodes).toHaveLength(1);
  process.kill(Number(nodes[0]), "SIGKILL");
  expect((await demo.finish()).code).toBe(1);
  await expectNothingLeft(demo);
});

test("the demo on a host without runsc says to run setup", async () => {
  const { code, stderr } = await launch(["demo"], { env: { BARISTA_RUNSC: "/absent" } }).finish();
  expect(code).toBe(5);
  expect(stderr).toContain("barista setup");
});

test("the doctor passes a sound host, after a real pause and resume", async () => {
  const { code, stdout } = await launch(["doctor"]).finish();
  expect(stdout).toMatch(/^ok +DNS .*the host itself gets no answer from 127.0.0.1/m);
  expect(stdout).not.toContain("FAILED");
  expect(stdout).toMatch(/^ok +pause .*\nok +resume /m);
  expect(code).toBe(0);
});

test("the doctor finds a runsc that saves but cannot restore, and names the fix", async () => {
  withoutKvm();
  const dir = await mkdtemp("/var/tmp/barista-broken-runsc-");
  onTestFinished(() => remove(dir));
  const script = `#!/bin/sh
    case " $* " in *" restore "*"-image-path"*) echo "cannot restore" >&2; exit 1;; esac
    exec '${(await findRunsc()).path}' "$@"`;
  await writeFile(join(dir, "runsc"), script, { mode: 0o755 });

  const env = { BARISTA_RUNSC: join(dir, "runsc") };
  const { code, stdout } = await launch(["doctor", "--json"], { env }).finish();
  const checks: HostCheck[] = JSON.parse(stdout);
  expect(checks.filter(({ ok }) => !ok)).toEqual([
    { ok: false, check: "resume", detail: expect.stringContaining("sudo barista setup") },
  ]);
  expect(code).toBe(1);
});
