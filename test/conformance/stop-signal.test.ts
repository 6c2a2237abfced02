import { mkdtemp } from "node:fs/promises";
import { join } from "node:path";
import { afterAll, afterEach, expect, test } from "vitest";
import { InstanceState, TtlAction } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { remove } from "../../src/host/files.js";
import { makeImage } from "../../src/images/make-image.js";
import { key } from "../support/driver.js";
import { nodeForTest } from "../support/fixtures.js";
import { addBusybox } from "../support/images.js";
import { onEachRuntime } from "../support/runtimes.js";
import { releases } from "../upgrade/releases.js";

const layout = await mkdtemp("/var/tmp/barista-test-image-");
afterAll(() => remove(layout));

const WORKLOAD = `
  for signal in 15 37; do trap "echo $signal >>/got; sync; exit $signal" $signal; done
  touch /dev/shm/ready; while :; do sleep 1000 & wait; done`;
const imageWith = (tag: string, stopSignal: string) =>
  makeImage(layout, tag, addBusybox, { cmd: ["sh", "-c", WORKLOAD], stopSignal });
const [good, bad] = [await imageWith("good", "SigRtMin+3"), await imageWith("bad", "SIGNOPE")];
const spec = { resources: { memMib: 128n }, process: { readyCmd: ["ls", "/dev/shm/ready"] } };

onEachRuntime(({ node, runtime }) => {
  afterEach(() => node.destroyAll());

  const exitCodeOf = async (id) => (await node.get(id)).stopReason.exitCode;

  test("a disk-only pause and a stop send the image's stop signal", async () => {
    const id = await node.run(good, spec);
    await node.pause(id, { keepMemory: false });
    await node.resume(id);
    await node.untilReady(id);
    expect(await node.sh(id, "cat /got")).toBe("37");
    expect((await node.stop(id)).degraded).toBe("");
    expect(await exitCodeOf(id)).toBe(37);
  });

  if (runtime !== "runsc") return;

  test("so does the TTL's stop", async () => {
    const id = await node.create(good, { ...spec, ttlSeconds: 1n, ttlAction: TtlAction.STOP });
    await node.start(id);
    await node.untilState(id, InstanceState.STOPPED);
    expect(await exitCodeOf(id)).toBe(37);
  });

  test("a stop signal that is none is reported, and SIGTERM takes its place", async () => {
    const whole = await node.spec(bad, spec);
    const created = await node.done(node.api.createInstance({ spec: whole, ...key() }));
    expect(created.degraded).toMatch(/STOPSIGNAL "SIGNOPE" is not a signal.*SIGTERM/);
    await node.start(whole.instanceId);
    await node.untilReady(whole.instanceId);
    expect((await node.stop(whole.instanceId)).degraded).toBe(created.degraded);
    expect(await exitCodeOf(whole.instanceId)).toBe(15);
  });

  test("an instance of the first release gets it after a pull, from its next boot on", async () => {
    const upgraded = await nodeForTest({ cli: join(releases()[0].dir, "dist/cli/main.js") });
    const id = await upgraded.run(good, spec);
    await upgraded.restart("SIGTERM", {});
    await upgraded.pull(good);
    expect((await upgraded.stop(id)).degraded).toMatch(/got SIGTERM.*too old/);
    await upgraded.start(id);
    await upgraded.untilReady(id);
    expect((await upgraded.stop(id)).degraded).toBe("");
    expect((await upgraded.get(id)).stopReason.exitCode).toBe(37);
  });
});
