import { Code } from "@connectrpc/connect";
import { expect, test } from "vitest";
import { key, refusal } from "../support/driver.js";
import { busyboxImage } from "../support/images.js";
import { onEachRuntime } from "../support/runtimes.js";

const image = await busyboxImage();

onEachRuntime(({ node }) => {
  test("T10: a key replayed three times gives one instance and the same operation", async () => {
    const request = { spec: await node.spec(image, { labels: { test: "t10" } }), ...key() };
    const racing = await Promise.all([1, 2, 3].map(() => node.api.createInstance(request)));
    const done = await node.done(racing[0]);
    await node.restart();

    expect(racing.map(({ opId }) => opId)).toEqual([done.opId, done.opId, done.opId]);
    expect(await node.api.createInstance(request)).toEqual(done);
    const { instances } = await node.api.listInstances({ labelSelector: { test: "t10" } });
    expect(instances).toHaveLength(1);
  });

  test("a replay does not act again, whatever has happened since", async () => {
    const instanceId = await node.run(image);
    const request = { instanceId, ...key() };
    const pause = await node.done(node.api.pauseInstance(request));
    await node.resume(instanceId);
    expect(await node.api.pauseInstance(request)).toEqual(pause);
    expect(await node.sh(instanceId, "echo awake")).toBe("awake");
  });

  test("the order of a map is no part of a request", async () => {
    const request = { spec: await node.spec(image, { labels: { a: "1", b: "2" } }), ...key() };
    const first = await node.done(node.api.createInstance(request));
    request.spec.labels = { b: "2", a: "1" };
    expect((await node.api.createInstance(request)).opId).toBe(first.opId);
  });

  test("a key cannot be used for another verb, instance or parameter", async () => {
    const [instanceId, other] = [await node.run(image), await node.run(image)];
    const request = { instanceId, graceSeconds: 1, ...key() };
    await node.done(node.api.stopInstance(request));
    for (const call of [
      () => node.api.startInstance(request),
      () => node.api.stopInstance({ ...request, instanceId: other }),
      () => node.api.stopInstance({ ...request, graceSeconds: 2 }),
    ]) {
      expect(await refusal(call())).toMatchObject({
        code: Code.InvalidArgument,
        reason: "INVALID_SPEC",
      });
    }
  });

  test("a refused call does not use up its key", async () => {
    const request = { instanceId: await node.create(image), ...key() };
    expect((await refusal(node.api.pauseInstance(request))).code).toBe(Code.FailedPrecondition);
    await node.start(request.instanceId);
    expect((await node.done(node.api.pauseInstance(request))).kind).toBe("pause");
  });

  test("of racing creates of one id, one wins, and the instance then starts", async () => {
    const spec = await node.spec(image);
    const results = await Promise.allSettled(
      [1, 2, 3].map(() => node.api.createInstance({ spec, ...key() })),
    );
    const winners = results.filter(({ status }) => status === "fulfilled");
    expect(winners).toHaveLength(1);
    await node.done(winners[0].value);
    await node.start(spec.instanceId);
  });
});
