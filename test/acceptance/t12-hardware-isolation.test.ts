import { Code } from "@connectrpc/connect";
import { expect, test } from "vitest";
import { key, refusal } from "../support/driver.js";
import { IS_REAL_HYPEMAN } from "../support/extent.js";
import { nodeForTest } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { onEachRuntime } from "../support/runtimes.js";

const image = await busyboxImage();

const DEMAND = { requireHardwareIsolation: true };

onEachRuntime(({ node, can, runtime, settings }) => {
  if (can.hardwareIsolation) {
    test("T12: a demand for hardware isolation is accepted", async () => {
      const id = await node.run(image, {}, DEMAND);
      expect(await node.sh(id, "echo alive")).toBe("alive");
    });

    if (IS_REAL_HYPEMAN) return;
    test("T12: the demand passes over the runtimes that lack it, and a named one is not replaced", async () => {
      const mixed = await nodeForTest({ ...settings, runtimes: ["runsc", "microvm", runtime] });
      const runtimeFor = async (spec, request) =>
        (await mixed.get(await mixed.create(image, spec, request))).runtime;
      expect([await runtimeFor({}, {}), await runtimeFor({}, DEMAND)]).toEqual(["runsc", runtime]);
      const named = await refusal(runtimeFor({ runtime: "microvm" }, DEMAND));
      expect(named.reason).toBe("CAPABILITY_MISSING");
    });
    return;
  }

  test("T12: a demand for hardware isolation is refused, and the instance is never created", async () => {
    const request = { spec: await node.spec(image), ...key() };
    const demand = node.api.createInstance({ ...request, ...DEMAND });
    expect(await refusal(demand)).toMatchObject({
      code: Code.FailedPrecondition,
      reason: "CAPABILITY_MISSING",
      message: expect.stringContaining("hardware isolation"),
    });
    expect((await node.api.listInstances({})).instances).toEqual([]);

    // The demand was all that stood in the way, and neither the id nor the key was used up.
    await node.done(node.api.createInstance(request));
  });
});
