// What an instance costs that does nothing, or next to nothing.
import { readFile } from "node:fs/promises";
import { setTimeout } from "node:timers/promises";
import { Cgroup } from "../src/host/cgroup.js";
import { Paths } from "../src/runtimes/local/paths.js";
import type { Rig } from "./rig.js";
import { RunscByHand } from "./runsc-by-hand.js";
import { BASELINE, OURS } from "./samples.js";
import { ThroughNode } from "./subject.js";

const HEAP_MIB = 256;
const EXECS_PER_ROUND = 10;
const IDLE_MS = 3000;

async function withPair(rig: Rig, work: (ours: ThroughNode, byHand: RunscByHand) => Promise<void>) {
  const { node, runsc, image, rootfs } = rig;
  const ours = await ThroughNode.create(node, image, HEAP_MIB);
  const byHand = await RunscByHand.create(runsc, `${node.dir}/by-hand`, rootfs, HEAP_MIB);
  await work(ours, byHand).finally(() => Promise.all([ours.close(), byHand.close()]));
}

export async function measureExec(rig: Rig) {
  const { samples, barista, rounds } = rig;
  const row = samples.aim("Exec of `true`", { times: 0.6 });
  await withPair(rig, async (ours, byHand) => {
    await Promise.all([ours.start(), byHand.start()]);
    const box = await barista.connect(ours.id);
    for (let n = 0; n < rounds * EXECS_PER_ROUND; n++) {
      await setTimeout(20);
      await samples.time(row, OURS, () => box.exec(["/bin/true"]));
      await setTimeout(20);
      await samples.time(row, BASELINE, () => byHand.exec("/bin/true"));
    }
    const began = performance.now();
    await byHand.exec("/bin/sh", "-c", "for n in $(seq 100); do /bin/true; done");
    const floor = "Of that, gVisor's own time to run `true` from a shell";
    samples.add(floor, BASELINE, (performance.now() - began) / 100);
  });
  return undefined;
}

export async function measureIdleMemory(rig: Rig) {
  const { samples, node } = rig;
  const { nodeId } = await node.api.getNodeInfo({});
  const row = samples.aim(`Host memory of an idle ${HEAP_MIB} MiB instance, MiB`, { more: 25 });
  for (let round = 0; round < Math.min(rig.rounds, 3); round++) {
    const bare = new Cgroup("barista", `bench.${process.pid}`);
    await bare.create({ memoryBytes: 4n << 30n, cpus: 2, tasks: 1000 });
    await withPair(rig, async (ours, byHand) => {
      const join = 'for file in $0; do echo 0 >"$file"; done; exec "$@"';
      byHand.wrapper = ["sh", "-c", join, bare.joinFiles().join(" ")];
      await Promise.all([ours.start(), byHand.start()]);
      await setTimeout(IDLE_MS);
      samples.add(row, OURS, await heldMib(new Paths(nodeId, "").cgroup(ours.id)));
      samples.add(row, BASELINE, await heldMib(bare));
    });
    await bare.remove();
  }
  return undefined;
}

/** All that a cgroup is charged for, the kernel's own memory too, less its cached files. */
async function heldMib(cgroup: Cgroup): Promise<number> {
  const [dir] = cgroup.joinFiles().map((file) => file.replace(/[^/]+$/, ""));
  const active = /^active_file (\d+)/m.exec(await readFile(`${dir}memory.stat`, "utf8"))?.[1];
  return (Number((await cgroup.usage()).memoryBytes) - Number(active)) / 2 ** 20;
}
