// A fleet of two nodes with etcd and MinIO, all on this machine, beside a lone node.
import { createHash } from "node:crypto";
import { readFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { create } from "@bufbuild/protobuf";
import { StoreKey } from "../src/bucket/store-key.js";
import { newId } from "../src/core/ids.js";
import { required } from "../src/core/required.js";
import { type Changes, Etcd } from "../src/fleet/etcd.js";
import { Members } from "../src/fleet/members.js";
import { Registry } from "../src/fleet/registry.js";
import { MemberSchema, ProcessSchema } from "../src/gen/barista/node/v1alpha1/node_pb.js";
import { remove } from "../src/host/files.js";
import { run } from "../src/host/programs.js";
import { eventually, key } from "../test/support/driver.js";
import { type FleetNode, STORE, startFleet } from "../test/support/fleet.js";
import type { Rig } from "./rig.js";
import { BASELINE, OURS } from "./samples.js";
import { fetchMemory, ThroughNode } from "./subject.js";

const SMALL_MIB = 16;
const LARGE_MIB = 256;
const PAGE_SIZE = 50;
/** After so many writes, etcd is busy with its own snapshots for a while. */
const ETCD_SETTLE_MS = 10_000;
/** etcd allows 128 changes in a transaction, and an entry has at most 5 keys. */
const ENTRIES_AT_ONCE = 25;

type Fleet = Awaited<ReturnType<typeof startFleet>>;

export async function measureFleet(rig: Rig) {
  const fleet = await startFleet(2, () => ({ env: { BARISTA_RUNSC: rig.runsc.path } }));
  try {
    for (const measure of [secondUpload, move, wakes]) await measure(rig, fleet);
  } finally {
    await fleet.close();
  }
  return undefined;
}

async function started(node: Rig["node"], image: string, heapMib: number) {
  const subject = await ThroughNode.create(node, image, heapMib);
  await node.start(subject.id);
  await eventually(() => subject.get("/state").catch(() => undefined));
  return subject;
}

async function pauseAndUpload(node: FleetNode, subject: ThroughNode): Promise<void> {
  await subject.pause();
  await node.api.backUpInstance({ instanceId: subject.id });
}

async function secondUpload({ image, samples, rounds }: Rig, { nodes: [node], s3 }: Fleet) {
  const row = samples.aim("An upload after 2% of 256 MiB has changed, in % of the heap", {
    most: 6,
  });
  const subject = await started(node, image, LARGE_MIB);
  await pauseAndUpload(node, subject);
  for (let round = 0; round < rounds; round++) {
    const before = await s3.sizesIn(STORE);
    await subject.get("/change?0.02");
    await pauseAndUpload(node, subject);
    let bytes = 0;
    for (const [name, size] of await s3.sizesIn(STORE)) bytes += before.has(name) ? 0 : size;
    samples.add(row, OURS, (100 * bytes) / (LARGE_MIB << 20));
  }
  await subject.close();
}

async function move({ node: lone, image, samples, rounds }: Rig, { nodes }: Fleet) {
  const [ours, theirs] = [
    await started(nodes[0], image, LARGE_MIB),
    await started(lone, image, LARGE_MIB),
  ];
  const copy = join(lone.dir, "copy");
  let moves = 0;
  for (const [change, what] of [
    ["/dirty", "every page"],
    ["/change?0.02", "2%"],
  ]) {
    const row = samples.aim(`A move of 256 MiB, of which ${what} is new`, { times: 1.5 });
    const moveOn = async () => {
      const [from, to] = [nodes[moves % 2], nodes[++moves % 2]];
      await from.done(from.api.moveInstance({ instanceId: ours.id, node: to.id, ...key() }));
      await ours.resume();
    };
    // The first move also carries the image.
    if (moves === 0) await moveOn();
    for (let round = 0; round < rounds; round++) {
      for (const subject of [ours, theirs]) await subject.get(change);
      await fetchMemory(4 * LARGE_MIB);
      await samples.time(row, BASELINE, async () => {
        await theirs.pause();
        await run("cp", ["--recursive", dirname(theirs.savedIn), copy]);
        await run("sync", ["--file-system", copy]);
        await theirs.resume();
      });
      await remove(copy);
      await theirs.settle();
      await fetchMemory(4 * LARGE_MIB);
      await samples.time(row, OURS, moveOn);
      await ours.settle();
    }
  }
  await Promise.all([ours.close(), theirs.close()]);
}

async function wakes({ node: lone, image, samples, rounds }: Rig, fleet: Fleet) {
  const [node] = fleet.nodes;
  const [ours, theirs] = [
    await started(node, image, SMALL_MIB),
    await started(lone, image, SMALL_MIB),
  ];
  async function wake(row: string, side: string, subject: ThroughNode) {
    await (subject === ours ? pauseAndUpload(node, subject) : subject.pause());
    await subject.settle();
    await fetchMemory(2 * SMALL_MIB + 256);
    await samples.time(row, side, () => subject.resume());
    await subject.settle();
  }
  const onOwner = samples.aim("A wake on the owning node, and on a lone node", { times: 1.15 });
  for (let round = 0; round < rounds; round++) {
    await wake(onOwner, OURS, ours);
    await wake(onOwner, BASELINE, theirs);
  }

  const [waking, firstPage, laterPage] = [
    "A wake",
    "The first page of `ls`",
    "A later page of `ls`",
  ].map((what) =>
    samples.aim(`${what} with 100,000 sleepers in etcd, and with 1,000`, { times: 1.5 }),
  );
  for (const [side, more] of [
    [BASELINE, 1000],
    [OURS, 99_000],
  ] as const) {
    await pauseAndUpload(node, ours);
    await addSleepers(fleet, ours.id, more);
    await setTimeout(ETCD_SETTLE_MS);
    const list = (pageToken = "") => node.api.listInstances({ pageSize: PAGE_SIZE, pageToken });
    let { nextPageToken } = await list();
    for (let round = 0; round < rounds; round++) {
      await ours.resume();
      await wake(waking, side, ours);
      await samples.time(firstPage, side, list);
      await samples.time(
        laterPage,
        side,
        async () => ({ nextPageToken } = await list(nextPageToken)),
      );
    }
  }
  await Promise.all([ours.close(), theirs.close()]);
}

/** Writes copies of a paused instance's entry, as those of a node that is only in etcd. */
async function addSleepers({ nodes, etcd: server }: Fleet, id: string, count: number) {
  const root = `barista/${createHash("sha256").update(STORE).digest("hex").slice(0, 16)}/`;
  const etcd = new Etcd(server.options, root);
  const storeKey = new StoreKey(
    (await readFile(join(nodes[0].dataDir, "store-key"), "utf8")).trim(),
  );
  const { entry } = required(await new Registry(etcd, storeKey).read(id), "the instance's entry");
  const nodeId = newId();
  const members = new Members(etcd, storeKey, 3600);
  await members.announce(create(MemberSchema, { info: { nodeId }, isDrained: true }));
  await members.renew(nodeId);

  // The test server's command has all of its source.
  const process = create(ProcessSchema, { startCmd: ["node", "server.js"] });
  const changes: Changes = [];
  const collecting = new Registry(
    {
      get: async () => [],
      range: async () => [],
      commit: async (_, more) => BigInt(changes.push(...more)),
    },
    storeKey,
  );
  for (let n = 1; n <= count; n++) {
    const spec = { ...entry.instance.spec, instanceId: newId(), process };
    await collecting.publish(spec.instanceId, () => ({
      ...entry,
      instance: { ...entry.instance, nodeId, spec },
    }));
    if (n % ENTRIES_AT_ONCE === 0) await etcd.commit([], changes.splice(0));
  }
  etcd.close();
}
