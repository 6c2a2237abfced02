import { statfsSync, statSync } from "node:fs";
import { availableParallelism, totalmem } from "node:os";
import { join } from "node:path";
import { Code } from "@connectrpc/connect";
import { afterEach, expect, test } from "vitest";
import { InstanceState } from "../../src/gen/barista/node/v1alpha1/node_pb.js";
import { eventually, refusal } from "../support/driver.js";
import { nodeForFile, nodeForTest } from "../support/fixtures.js";
import { busyboxImage } from "../support/images.js";
import { runSession, SESSION } from "../support/session.js";

const MIB = 1 << 20;
const EXHAUSTED = { code: Code.ResourceExhausted, reason: "RESOURCES_EXHAUSTED" };

// Two sessions of 128 MiB fit in the 300 that may be promised, though not in the 200 that there are.
const node = await nodeForFile({ args: ["--memory-mib", "200", "--overcommit", "1.5"] });
const image = await busyboxImage();
const create = () => node.create(image, SESSION);
const leftMib = async () => Number((await node.api.getNodeInfo({})).allocatableResources.memMib);

afterEach(() => node.destroyAll());

test("by default the totals are the host's, and its memory may be promised twice", async () => {
  const plain = await nodeForTest();
  const { totalResources, allocatableResources } = await plain.api.getNodeInfo({});
  const { blocks, bsize } = statfsSync(plain.dataDir);
  const [vcpu, memMib] = [availableParallelism(), BigInt(Math.floor(totalmem() / MIB))];
  const diskMib = BigInt(Math.floor((blocks * bsize) / MIB));
  expect(totalResources).toMatchObject({ vcpu, memMib, diskMib });
  expect(allocatableResources).toMatchObject({ vcpu, memMib: 2n * memMib });
  expect(allocatableResources.diskMib).toBeGreaterThan(0n);
  expect(allocatableResources.diskMib).toBeLessThan(diskMib);
});

test("an instance counts against memory only while it runs", async () => {
  const id = await create();
  const seen = [await leftMib()];
  for (const verb of ["start", "checkpoint", "pause", "resume", "stop", "start", "destroy"]) {
    await node[verb](id);
    seen.push(await leftMib());
  }
  expect(seen).toEqual([300, 172, 172, 300, 172, 300, 172, 300]);
  expect((await node.api.getNodeInfo({})).totalResources.memMib).toBe(200n);
});

test("the disk reserve grows with what runs, holds real blocks, and is given back", async () => {
  const untilReserved = (mib: number) =>
    eventually(async () => Number((await node.api.getDiskUsage({})).reservedBytes) === mib * MIB);
  // Each session needs its 128 MiB and 324 more for its image, and the node needs 96.
  const [first, second] = await Promise.all([runSession(node), runSession(node)]);
  await untilReserved(1000);
  expect(statSync(join(node.dataDir, "reserve")).blocks * 512).toBeGreaterThanOrEqual(1000 * MIB);

  await node.pause(first);
  await untilReserved(548);
  await node.stop(second, 0);
  await untilReserved(0);
  await node.resume(first);
  await untilReserved(548);
});

test("a start is refused if the disk could not take the instance's pause", async () => {
  const memMib = (await node.api.getNodeInfo({})).totalResources.diskMib;
  const roomy = await nodeForTest({ args: ["--memory-mib", String(memMib)] });
  const id = await roomy.create(image, { resources: { ...SESSION.resources, memMib } });
  expect(await refusal(roomy.start(id))).toEqual({
    ...EXHAUSTED,
    message: expect.stringMatching(/disk .* MiB short/),
  });
  expect((await roomy.get(id)).state).toBe(InstanceState.CREATED);
  expect((await roomy.api.getDiskUsage({})).reservedBytes).toBe(0n);
});
