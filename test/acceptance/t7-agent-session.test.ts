import { randomUUID } from "node:crypto";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { expect, onTestFinished, test } from "vitest";
import { ask } from "../../src/demo/acp-client.js";
import { addAgent, agentOptions } from "../../src/demo/agent-image.js";
import { QUESTION, startProvider, telling } from "../../src/demo/provider.js";
import { run } from "../../src/host/programs.js";
import { makeImage } from "../../src/images/make-image.js";
import { Barista, type CreateOptions } from "../../src/sdk/index.js";
import { nodeForFile } from "../support/fixtures.js";
import { heldFor } from "../support/host.js";
import { addBusybox } from "../support/images.js";

const node = await nodeForFile();
// Busybox is there only to search the guest's files.
const image = await makeImage(join(node.dir, "image"), "agent", async (rootfs) => {
  await addBusybox(rootfs);
  await addAgent(rootfs);
});

/** Starts the agent as the workload, through gRPC, and tells it a fact. */
async function startSession(changes: CreateOptions = {}) {
  const provider = await startProvider();
  onTestFinished(() => provider.close());
  const options = { ...agentOptions(provider.port), diskMib: 64, ...changes };
  const instance = await new Barista({ node: node.socket }).run(image, options);
  const fact = randomUUID();
  const { sessionId } = await ask(instance, telling(fact));
  return { provider, instance, fact, sessionId };
}

test("T7: an agent session goes on with its conversation after a pause of 60 s", async () => {
  const { provider, instance, fact, sessionId } = await startSession();
  // A decoy shows that each search would find the fact if it were there.
  const decoy = randomUUID();
  await instance.exec("tee /decoy /tmp/decoy", { input: decoy });
  expect(provider.connections.map(({ readyState }) => readyState)).toEqual(["open"]);

  expect((await instance.pause({ requireMemory: true })).degraded).toBe("");
  expect(heldFor(instance.id)).toEqual([]);
  const disk = join(node.dataDir, "instances", instance.id, "disk.img");
  expect(await run("grep", ["-aoF", "-e", fact, "-e", decoy, disk])).toBe(`${decoy}\n`);
  await setTimeout(60_000);
  expect(provider.connections).toHaveLength(1);

  expect((await instance.resume({ requireMemory: true })).degraded).toBe("");
  expect((await ask(instance, QUESTION, sessionId)).text).toContain(fact);
  expect(provider.connections).toHaveLength(2);
  expect((await ask(instance, QUESTION)).text).toBe("You have not told me.");

  const everyFile = "find / -path /proc -prune -o -path /sys -prune -o -type f -print0";
  const { stdout } = await instance.exec(`${everyFile} | xargs -0 grep -lF -e ${fact} -e ${decoy}`);
  expect(stdout.trim().split("\n").sort()).toEqual(["/decoy", "/tmp/decoy"]);
});

test("T7's control: without post_restore_cmd the session has no provider", async () => {
  const { instance, sessionId } = await startSession({ postRestoreCmd: undefined });
  await instance.pause({ requireMemory: true });
  await instance.resume({ requireMemory: true });
  await expect(ask(instance, QUESTION, sessionId)).rejects.toThrow("model provider is closed");
});
