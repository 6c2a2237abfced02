import { afterEach, expect, test } from "vitest";
import { EventType } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { key, refusal } from "../support/driver.js";
import { busyboxImage } from "../support/images.js";
import { onEachRuntime } from "../support/runtimes.js";

const image = await busyboxImage();

onEachRuntime(({ node, can, runtime }) => {
  afterEach(() => node.destroyAll());

  const create = async (rest = {}) =>
    node.api.createInstance({ spec: await node.spec(image, rest), ...key() });

  test("usage counts memory while there is a sandbox, and the disk always", async () => {
    const instanceId = await node.run(image);
    const usage = async () => (await node.api.getStats({ instanceId })).instances[0].usage;
    await node.sh(instanceId, "head -c 8388608 /dev/urandom | tee /file >/tmp/file; sync /file");
    const running = await usage();
    expect(running.memoryBytes).toBeGreaterThan(8 << 20);
    expect(running.cpuSeconds).toBeGreaterThan(0);

    await node.stop(instanceId);
    const stopped = await usage();
    expect(stopped.memoryBytes).toBe(0n);
    if (can.nodeNetwork) expect(stopped.cpuSeconds).toBeGreaterThanOrEqual(running.cpuSeconds);
    else expect(stopped.cpuSeconds).toBe(0);
    // hypeman does not tell, and the node must not make a figure up.
    if (runtime === "hypeman") expect(stopped.disk).toBeUndefined();
    else expect(stopped.disk.allocatedBytes).toBeGreaterThanOrEqual(8 << 20);
  });

  test("a create reports each protection that the runtime lacks, and no other", async () => {
    const operation = await node.done(create());
    expect(operation.degraded.includes("network")).toBe(!can.nodeNetwork);
    expect(operation.degraded.includes("disk")).toBe(!can.diskQuota);
    const events = (await node.eventsOf(operation)).filter(
      ({ type }) => type === EventType.DEGRADATION,
    );
    expect(events.map(({ message }) => message).join("; ")).toBe(operation.degraded);

    expect((await node.start(operation.instanceId)).degraded).toBe("");
    expect((await node.get(operation.instanceId)).network !== undefined).toBe(can.nodeNetwork);
  });

  if (!can.diskQuota) {
    test("disk_mib is refused", async () => {
      expect(await refusal(create({ resources: { diskMib: 16n } }))).toMatchObject({
        reason: "CAPABILITY_MISSING",
        message: expect.stringContaining("disk_mib"),
      });
    });
  }

  if (!can.egressControl) {
    test.each([
      { egress: { mediated: true } },
      { network: { allowDomains: ["example.com"] } },
      { network: { denyNets: ["203.0.113.0/24"] } },
      { network: { headers: [{ domain: "example.com", name: "x-team", value: "a" }] } },
    ])("%j is refused", async (spec) => {
      expect(await refusal(create(spec))).toMatchObject({ reason: "CAPABILITY_MISSING" });
    });
  }

  if (!can.nodeNetwork) {
    test("allow_host_ports is refused", async () => {
      expect(await refusal(create({ network: { allowHostPorts: [8080] } }))).toMatchObject({
        reason: "CAPABILITY_MISSING",
        message: expect.stringContaining("allow_host_ports"),
      });
    });
  }
});
