// The halves of `barista demo` and `barista doctor` that run on the host's own network.

import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";
import { fileURLToPath } from "node:url";
import { messageOf } from "../core/errors.js";
import { SEARCH_PATH } from "../host/programs.js";
import { checkHost, type HostCheck } from "../setup/check-host.js";
import { hostError, type Say } from "../setup/report.js";
import { answerFromHost } from "./host-dns.js";
import type { TaskName } from "./main.js";

const MAIN = fileURLToPath(new URL("../demo/main.js", import.meta.url));

export async function demo(say: Say, signal: AbortSignal): Promise<void> {
  const failed = (await checkHost({ triesMicrovm: false })).filter(({ ok }) => !ok);
  signal.throwIfAborted();
  if (failed.length > 0) {
    const fixes = failed.map(({ check, detail }) => `\n  ${check}: ${detail}`).join("");
    throw hostError(`This host is not ready.${fixes}`);
  }
  await runInPrivate("demo", say, signal);
}

/** Checks the host and then, if nothing is missing, does a real save and restore on it. */
export async function doctor(signal: AbortSignal): Promise<HostCheck[]> {
  const checks = await checkHost();
  signal.throwIfAborted();
  if (checks.some(({ ok }) => !ok)) return checks;
  try {
    await runInPrivate("trial", (line) => checks.push(JSON.parse(line)), signal);
  } catch (caught) {
    if (caught === signal.reason) throw caught;
    checks.push({ ok: false, check: "temporary node", detail: messageOf(caught) });
  }
  return checks;
}

/**
 * Runs a task in network and mount namespaces of its own, so that its node changes neither the
 * host's routes and firewall nor a real node's. The task cleans up and ends when its stdin closes,
 * which happens even if this process is killed.
 */
async function runInPrivate(task: TaskName, onLine: Say, signal: AbortSignal): Promise<void> {
  const child = spawn("unshare", ["--net", "--mount", "--", process.execPath, MAIN, task], {
    env: { ...process.env, PATH: SEARCH_PATH },
    // Out of reach of the terminal's Ctrl-C, which would also hit the programs that clean up.
    detached: true,
    stdio: ["pipe", "pipe", "pipe", "ipc"],
  }) as ChildProcessWithoutNullStreams;
  answerFromHost(child);
  signal.addEventListener("abort", () => child.stdin.destroy());
  createInterface({ input: child.stdout }).on("line", onLine);
  const [failure, [code, killedBy]] = await Promise.all([text(child.stderr), once(child, "close")]);
  if (code !== 0) throw new Error(failure.trim() || `The ${task} ended with ${killedBy ?? code}.`);
  signal.throwIfAborted();
}
