import { afterEach, expect, test } from "vitest";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { markedBundle } from "../support/guest-bundle.js";
import { pidsOf, untilTidied } from "../support/host.js";
import { busyboxImage } from "../support/images.js";
import { heldElsewhere, onEachRuntime } from "../support/runtimes.js";

const image = await busyboxImage();

onEachRuntime(({ node, can, runtime, settings }) => {
  afterEach(() => node.destroyAll());

  const look = (id: string) => node.sh(id, "cat /disk; cat /tmp/memory 2>/dev/null || true");
  const afterPause = can.memorySnapshot ? "disk\nmemory" : "disk";

  async function runAndWrite() {
    const id = await node.run(image);
    await node.sh(id, "echo disk >/disk; echo memory >/tmp/memory");
    return id;
  }

  test.each(["SIGTERM", "SIGKILL"] as const)(
    "running and paused instances outlive a %s of the node",
    async (signal) => {
      const [running, paused] = [await runAndWrite(), await runAndWrite()];
      const { nodeId } = await node.api.getNodeInfo({});
      await node.pause(paused);

      await node.kill(signal);
      expect(node.process.exitCode).toBe(signal === "SIGTERM" ? 0 : null);
      expect(pidsOf(running)).not.toEqual([]);
      await node.launch();

      expect((await node.api.getNodeInfo({})).nodeId).toBe(nodeId);
      expect(await look(running)).toBe("disk\nmemory");
      expect((await node.get(paused)).state).toBe(InstanceState.PAUSED);
      await node.resume(paused);
      // The new node has adopted the old sandbox, and can do all with it that the old one could.
      await node.pause(running);
      await untilTidied(running);
      await node.resume(running);
      expect([await look(running), await look(paused)]).toEqual([afterPause, afterPause]);
    },
  );

  test("after an upgrade a sandbox keeps its bundle, and a start takes the new one and the disk", async () => {
    const id = await runAndWrite();
    await node.sh(id, "rm /etc/group; chown app /disk");
    for (const mark of ["second", "third"]) {
      const args = ["--guest-bundle", await markedBundle(mark)];
      await node.restart("SIGTERM", { ...settings, args });
      expect(await node.sh(id, "cat /tmp/bundle || true")).not.toBe(mark);

      await node.stop(id);
      const { degraded } = await node.start(id);
      // hypeman fixes a VM's volumes when it makes the VM.
      if (runtime === "hypeman") expect(degraded).toContain("keeps the guest agent");
      else expect([degraded, await node.sh(id, "cat /tmp/bundle")]).toEqual(["", mark]);
      expect(await node.sh(id, "cat /disk; stat -c %U /disk; test ! -e /etc/group")).toBe(
        "disk\napp",
      );
    }
    await node.destroy(id);
    expect(await heldElsewhere(settings, id)).toEqual([]);
  });
});
