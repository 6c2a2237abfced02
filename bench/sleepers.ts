// A node with 10,000 paused instances, beside one with 100.
import { linkSync, mkdirSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { systemClock } from "../src/core/clock.js";
import { newId } from "../src/core/ids.js";
import { required } from "../src/core/required.js";
import { run } from "../src/host/programs.js";
import { syncFileSystem } from "../src/host/space.js";
import { Journal } from "../src/journal/journal.js";
import { openDatabase } from "../src/journal/schema.js";
import { directWriter } from "../src/journal/writer.js";
import { Subnet } from "../src/network/subnet.js";
import { startNode, type TestNode } from "../test/support/node.js";
import type { Rig } from "./rig.js";
import { BASELINE, OURS } from "./samples.js";
import { ThroughNode } from "./subject.js";

export const SIDES = [
  { side: OURS, count: 10_000, subnet: "100.96.0.0/18" },
  { side: BASELINE, count: 100, subnet: "100.97.0.0/18" },
];
const PAGE_SIZE = 50;
const PAGES_PER_ROUND = 5;
/** Long enough to take in all that a node does once a minute. */
const IDLE_MS = 60_000;

export async function measureSleepers({ image, runsc, samples, rounds }: Rig) {
  const row = (what: string, times: number) => samples.aim(`10,000 paused: ${what}`, { times });
  const entries: { side: string; node: TestNode; subject: ThroughNode }[] = [];
  try {
    for (const { side, count, subnet } of SIDES) {
      const node = await startNode({
        gateway: true,
        args: ["--subnet", subnet],
        env: { BARISTA_RUNSC: runsc.path },
      });
      const subject = await ThroughNode.create(node, image, 16);
      entries.push({ side, node, subject });
      await subject.start();
      await subject.pause();
      await node.kill();
      await multiply(node, subject.id, count - 1, new Subnet(subnet));
    }
    await syncFileSystem(entries[0]?.node.dir ?? "");
    for (const { side, node } of entries) {
      await samples.time("10,000 paused: node start-up", side, () => node.launch());
    }
    // The first round is each node's first wake, while it still verifies the images that it found.
    for (let round = -1; round < rounds; round++) {
      for (const { side, subject } of entries) {
        await subject.settle();
        const name = round < 0 ? "10,000 paused: the first wake" : row("one wake, 16 MiB", 1.3);
        await samples.time(name, side, () => subject.resume());
        await subject.pause();
      }
    }
    // The verifying ends, and V8 tidies its heap for half a minute after the last work.
    await setTimeout(60_000);
    const before = entries.map(({ node }) => cpuMsOf(node));
    await setTimeout(IDLE_MS);
    for (const [n, { side, node }] of entries.entries()) {
      samples.add(row("idle CPU, ms a minute", 1.3), side, cpuMsOf(node) - (before[n] ?? 0));
      const status = readFileSync(`/proc/${node.process.pid}/status`, "utf8");
      const peak = samples.aim("10,000 paused: the node's peak memory, MiB", { most: 300 });
      samples.add(peak, side, Number(/^VmHWM:\s*(\d+)/m.exec(status)?.[1]) / 1024);
    }
    for (let n = 0; n < rounds * PAGES_PER_ROUND; n++) {
      for (const { side, node } of entries) {
        await samples.time(row(`a page of ${PAGE_SIZE} of \`ls\``, 1.3), side, () =>
          node.api.listInstances({ pageSize: PAGE_SIZE }),
        );
      }
    }
  } finally {
    // Destroying them one by one would take minutes, and none has a sandbox.
    for (const { node, subject } of entries) {
      if (node.isUp) await subject.close();
      await node.kill();
      await run("rm", ["-rf", node.dir], { timeoutMs: 600_000 });
    }
  }
  return undefined;
}

/** Gives a stopped node copies of a paused instance, as a fork and a pause would leave them. */
export async function multiply(node: TestNode, id: string, count: number, subnet: Subnet) {
  const db = openDatabase(join(node.dataDir, "journal.db"));
  const journal = new Journal(db, directWriter(db), systemClock);
  const original = journal.read.instance(id);
  const paused = required(journal.read.findSnapshot(original.pauseSnapshotId), "its pause");
  const copies = Array.from({ length: count }, () => ({
    instanceId: newId(),
    snapshotId: newId(),
  }));
  await journal.commit((tx) => {
    const taken = new Set([original.address]);
    for (const { instanceId, snapshotId } of copies) {
      const address = subnet.allocate((it) => taken.has(it));
      taken.add(address);
      const instance = { ...original.instance, spec: { ...original.instance.spec, instanceId } };
      tx.addInstance({ ...original, instance, address, pauseSnapshotId: snapshotId });
      tx.putSnapshot({ ...paused, snapshot: { ...paused.snapshot, instanceId, snapshotId } });
    }
  });
  db.close();
  // None of the copies is ever resumed, so they may share their files.
  for (const { instanceId, snapshotId } of copies) {
    linkAll(join(node.dataDir, "instances", id), `../${instanceId}`);
    linkAll(
      join(node.dataDir, "snapshots", original.pauseSnapshotId, "memory"),
      `../../${snapshotId}/memory`,
    );
  }
}

function linkAll(folder: string, relativeCopy: string): void {
  const copy = join(folder, relativeCopy);
  mkdirSync(copy, { recursive: true });
  for (const name of readdirSync(folder)) linkSync(join(folder, name), join(copy, name));
}

function cpuMsOf({ process: { pid } }: TestNode): number {
  const threads = readdirSync(`/proc/${pid}/task`).map((id) =>
    Number.parseInt(readFileSync(`/proc/${pid}/task/${id}/schedstat`, "utf8"), 10),
  );
  return threads.reduce((sum, ns) => sum + ns, 0) / 1e6;
}
