import { afterEach, expect, test } from "vitest";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { cliFor } from "../cli/cli.js";
import { key } from "../support/driver.js";
import { onEachRuntime } from "../support/runtimes.js";
import { livesOf, runSession } from "../support/session.js";

/** It holds 200 MiB for this many rounds. */
const greedy = (count: number) => [
  "dd",
  "if=/dev/zero",
  "of=/dev/null",
  "bs=200M",
  `count=${count}`,
];
const WRITE = ["dd", "if=/dev/zero", "of=/large", "bs=1M", "count=100"];
const LARGER = { memMib: 512n, diskMib: 256n, vcpu: 2 };

onEachRuntime(({ node, can }) => {
  afterEach(() => node.destroyAll());
  const { barista, attempt } = cliFor(node.socket);
  const resize = (instanceId: string, resources: object) =>
    node.done(node.api.resizeInstance({ instanceId, resources, ...key() }));
  const fits = async (id: string) =>
    [await node.exec(id, greedy(20)), await node.exec(id, WRITE)].map(({ code }) => code === 0);

  test("labels and the variables of new commands change", async () => {
    const id = await runSession(node, { labels: { a: "1", b: "2" } });
    await barista("update", id, "-l", "c=3", "--remove-label", "a", "-e", "WORD=it's new");
    expect((await node.get(id)).spec.labels).toEqual({ b: "2", c: "3" });
    expect(await node.sh(id, "echo $WORD")).toBe("it's new");
    if (!can.resize) await expect(resize(id, { memMib: 512n })).rejects.toThrow("cannot resize");
  });

  test.each(can.liveResize ? [true] : [])("an instance grows with its memory", async () => {
    const id = await runSession(node);
    const lives = await livesOf(node, id);
    const small = await node.snapshot(id);
    expect((await node.exec(id, greedy(100_000))).code).toBe(137);
    expect((await node.exec(id, WRITE)).stderr).toContain("No space left");
    await node.sh(id, "rm /large");
    await barista("update", id, "--mem-mib", "512", "--disk-mib", "256", "--vcpu", "2");
    expect(await node.get(id)).toMatchObject({ state: InstanceState.RUNNING, resources: LARGER });
    expect(await fits(id)).toEqual([true, true]);
    expect(await livesOf(node, id)).toEqual(lives);

    // Memory from before keeps the new size.
    await node.resumeSnapshot(small, { requireMemory: true, fromAnyState: true });
    expect(await fits(id)).toEqual([true, true]);
    await node.pause(id);
    await resize(id, { memMib: 640n });
    expect((await node.get(id)).state).toBe(InstanceState.PAUSED);
    await node.resume(id, { requireMemory: true });
    expect(await livesOf(node, id)).toEqual(lives);

    expect((await attempt("update", id, "--mem-mib", "128")).stderr).toContain("cannot shrink");
    expect((await attempt("update", id, "--mem-mib", "9999999")).code).not.toBe(0);
    const { instanceId } = await node.fork(small, { requireMemory: true, resources: LARGER });
    expect(await fits(instanceId)).toEqual([true, true]);
    expect(await livesOf(node, instanceId)).toEqual(lives);
  });

  test.each(can.resize && !can.liveResize ? [true] : [])(
    "new sizes wait for a cold boot",
    async () => {
      const id = await runSession(node);
      const lives = await livesOf(node, id);
      expect((await resize(id, LARGER)).degraded).toContain("cold boot");
      await node.pause(id);
      await node.resume(id, { requireMemory: true });
      expect(await livesOf(node, id)).toEqual(lives);
      await node.stop(id);
      await node.start(id);
      expect([await fits(id), await node.sh(id, "nproc")]).toEqual([[true, true], "2"]);
      expect((await livesOf(node, id))[0]).toBe(lives[0]);
    },
  );
});
