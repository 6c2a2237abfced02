import { Code } from "@connectrpc/connect";
import { expect, test } from "vitest";
import { key, refusal } from "../support/driver.js";
import { busyboxImage } from "../support/images.js";
import { onEachRuntime } from "../support/runtimes.js";

const image = await busyboxImage();

onEachRuntime(({ node }) => {
  test("T12: a demand for hardware isolation is refused, and the instance is never created", async () => {
    const request = { spec: await node.spec(image), ...key() };
    const demand = node.api.createInstance({ ...request, requireHardwareIsolation: true });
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
