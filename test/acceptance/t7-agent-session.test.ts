import { randomUUID } from "node:crypto";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { describe, type TestContext, test } from "vitest";
import { ask } from "../../src/demo/acp-client.js";
import { addAgent, agentCommand, agentOptions } from "../../src/demo/agent-image.js";
import { QUESTION, startProvider, telling } from "../../src/demo/provider.js";
import { run } from "../../src/host/programs.js";
import { makeImage } from "../../src/images/make-image.js";
import { Barista, type CreateOptions } from "../../src/sdk/index.js";
import { nodeForFile } from "../support/fixtures.js";
import { untilTidied } from "../support/host.js";
import { addBusybox } from "../support/images.js";
import { runtimesThat } from "../support/matrix.js";
import { provide } from "../support/runtimes.js";

let making: Promise<string> | undefined;

// The runtimes sleep through their minute together.
describe.concurrent.each(runtimesThat("memorySnapshot"))("on %s", async (runtime) => {
  const settings = await provide(runtime);
  const node = await nodeForFile(settings);
  // Busybox is there only to search the guest's files.
  making ??= makeImage(join(node.dir, "image"), "agent", async (rootfs) => {
    await addBusybox(rootfs);
    await addAgent(rootfs);
  });
  const image = await making;
  await node.pull(image);
  // hypeman's guests find the host at their gateway.
  const gateway = (await settings.daemon?.sdk.capabilities.get())?.network.gateway;

  /** Starts the agent as the workload, through gRPC, and tells it a fact. */
  async function startSession({ onTestFinished }: TestContext, changes: CreateOptions = {}) {
    const provider = await startProvider(gateway);
    onTestFinished(() => provider.close());
    const command = agentCommand("serve", gateway, String(provider.port));
    const instance = await new Barista({ node: node.socket }).run(image, {
      ...agentOptions(provider.port),
      ...(gateway && { command, allowHostPorts: [] }),
      ...{ diskMib: 64, memMib: 256, ...changes },
    });
    const fact = randomUUID();
    const { sessionId } = await ask(instance, telling(fact));
    // A VM's connection could outlive a pause, but no real provider waits that long.
    const hangUp = () => provider.connections.map((socket) => socket.destroy());
    return { provider, instance, fact, sessionId, hangUp };
  }

  test("T7: an agent session goes on with its conversation after a pause of 60 s", async (context) => {
    const { expect } = context;
    const { provider, instance, fact, sessionId, hangUp } = await startSession(context);
    // A decoy shows that each search would find the fact if it were there.
    const decoy = randomUUID();
    await instance.exec("tee /decoy /tmp/decoy", { input: decoy });
    expect(provider.connections.map(({ readyState }) => readyState)).toEqual(["open"]);

    expect((await instance.pause({ requireMemory: true })).degraded).toBe("");
    await untilTidied(instance.id);
    if (!settings.daemon) {
      const disk = join(node.dataDir, "instances", instance.id, "disk.img");
      const onDisk = await run("grep", ["-aoF", "-e", fact, "-e", decoy, disk]);
      // The decoy is there twice where /tmp is on the disk.
      expect(new Set(onDisk.trim().split("\n"))).toEqual(new Set([decoy]));
    }
    hangUp();
    await setTimeout(60_000);
    expect(provider.connections).toHaveLength(1);

    expect((await instance.resume({ requireMemory: true })).degraded).toBe("");
    expect((await ask(instance, QUESTION, sessionId)).text).toContain(fact);
    expect(provider.connections).toHaveLength(2);
    expect((await ask(instance, QUESTION)).text).toBe("You have not told me.");

    // The image and the agent's files were there before the fact.
    const spared = ["/proc", "/sys", "/usr", "/.barista"].map((path) => `-path ${path} -prune -o`);
    const everyFile = `find / ${spared.join(" ")} -type f -print0`;
    const found = await instance.exec(`${everyFile} | xargs -0 grep -lF -e ${fact} -e ${decoy}`);
    expect(found.stdout.trim().split("\n").sort()).toEqual(["/decoy", "/tmp/decoy"]);
  });

  test("T7's control: without post_restore_cmd the session has no provider", async (context) => {
    const { instance, sessionId, hangUp } = await startSession(context, {
      postRestoreCmd: undefined,
    });
    await instance.pause({ requireMemory: true });
    hangUp();
    await instance.resume({ requireMemory: true });
    await context.expect(ask(instance, QUESTION, sessionId)).rejects.toThrow("provider is closed");
  });
});
