import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp } from "node:fs/promises";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { BaristaError, messageOf } from "../core/errors.js";
import { remove } from "../host/files.js";
import { pollUntil } from "../host/processes.js";
import { Barista, ErrorReason } from "../sdk/index.js";
import { PRIVATE_RESOLVER } from "./host-dns.js";

const CLI = fileURLToPath(new URL("../cli/main.js", import.meta.url));
/** Unlike /tmp, this is on a disk, which is where a paused instance belongs. */
const PREFIX = "/var/tmp/barista-demo-";
const TIMEOUT_MS = 300_000;
const LOG_TAIL_CHARS = 2000;

export class CleanUpError extends Error {}

/** Runs `work` with a new node and a folder. Both are removed afterwards, with every instance on the node. */
export async function withTemporaryNode(
  work: (barista: Barista, dir: string) => Promise<void>,
): Promise<void> {
  const dir = await mkdtemp(PREFIX);
  const barista = new Barista({ node: socketIn(dir), token: "", retryTimeoutMs: 0 });
  const node = await startNode(dir).catch(async (caught) => {
    await remove(dir);
    throw caught;
  });
  try {
    await work(barista, dir);
  } finally {
    await cleanUp(barista, node, dir).catch((cause) => {
      throw new CleanUpError(
        `Cleaning up failed: ${messageOf(cause)}\nRun "barista serve --data-dir ${dir}/data", destroy its instances, and remove ${dir}.`,
      );
    });
  }
}

function socketIn(dir: string): string {
  return join(dir, "node.sock");
}

function startNode(dir: string): Promise<ChildProcess> {
  const args = [CLI, "serve", "--data-dir", join(dir, "data"), "--listen", socketIn(dir)];
  args.push("--runtime", "runsc", "--dns", PRIVATE_RESOLVER);
  const node = spawn(process.execPath, args, { stdio: ["ignore", "pipe", "pipe"] });
  const timer = setTimeout(() => node.kill("SIGKILL"), TIMEOUT_MS);
  let log = "";
  node.stderr.on("data", (chunk) => {
    log = (log + chunk).slice(-LOG_TAIL_CHARS);
  });
  return new Promise<ChildProcess>((resolve, reject) => {
    // The node prints nothing there until it listens.
    node.stdout.once("data", () => resolve(node));
    node.once("close", () => reject(new Error(`The node did not start:\n${log.trim()}`)));
    node.once("error", reject);
  }).finally(() => clearTimeout(timer));
}

async function cleanUp(barista: Barista, started: ChildProcess, dir: string): Promise<void> {
  // Sandboxes outlive their node, so one that has died is started again to end them.
  const answers = await barista.info().then(Boolean, () => false);
  if (!answers) await stopNode(started);
  const node = answers ? started : await startNode(dir);
  try {
    await pollUntil("the instances to be destroyed", TIMEOUT_MS, () => destroyAll(barista));
  } finally {
    barista.close();
    await stopNode(node);
  }
  await remove(dir);
}

/** Gives false if some instance is busy with another operation. */
async function destroyAll(barista: Barista): Promise<boolean> {
  try {
    for (const { spec } of await barista.list()) {
      if (spec) await (await barista.connect(spec.instanceId)).destroy();
    }
    return true;
  } catch (caught) {
    if (BaristaError.from(caught).reason === ErrorReason.CONCURRENT_OPERATION) return false;
    throw caught;
  }
}

async function stopNode(node: ChildProcess): Promise<void> {
  if (node.exitCode !== null || node.signalCode !== null) return;
  const timer = setTimeout(() => node.kill("SIGKILL"), TIMEOUT_MS);
  node.kill("SIGTERM");
  await once(node, "exit");
  clearTimeout(timer);
}
