import { expect, test } from "vitest";
import { InstanceState, OperationState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { armKillSwitch, crashAt, expectNoOrphans } from "../support/crash.js";
import { key } from "../support/driver.js";
import { busyboxImage } from "../support/images.js";
import { heldElsewhere, onEachRuntime } from "../support/runtimes.js";

onEachRuntime(({ node, settings }) => {
  test("T5: a create whose node is killed is finished by the next, and leaves no orphan", async () => {
    await armKillSwitch(node);
    const request = { spec: await node.spec(await busyboxImage()), ...key() };
    const { instanceId } = request.spec;

    const create = () => node.api.createInstance(request);
    const operation = await crashAt(node, "after create provision", create);
    expect(operation.state).toBe(OperationState.DONE);
    expect((await node.api.listInstances({})).instances).toMatchObject([
      { spec: { instanceId }, state: InstanceState.CREATED },
    ]);
    await expectNoOrphans(node, settings);

    await node.start(instanceId);
    expect(await node.sh(instanceId, "echo alive")).toBe("alive");
    await node.destroy(instanceId);
    await expectNoOrphans(node, settings);
    expect(await heldElsewhere(settings, instanceId)).toEqual([]);
  });
});
