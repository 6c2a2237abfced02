// Measures microVMs beside QEMU driven by hand. Each heap is filled once, and then dirtied anew.
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { required } from "../src/core/required.js";
import { ImageStore } from "../src/images/image-store.js";
import { vmMemoryMib } from "../src/runtimes/limits.js";
import { PACKED_IMAGE } from "../src/runtimes/microvm/machines.js";
import { pidsOf } from "../test/support/host.js";
import { nodeImage } from "../test/support/images.js";
import { startNode, type TestNode } from "../test/support/node.js";
import { ask } from "../test/support/workload.js";
import type { Line } from "./plot.js";
import { QemuByHand } from "./qemu-by-hand.js";
import type { Settings } from "./rig.js";
import { BASELINE, OURS, Samples } from "./samples.js";
import { firstReply, type Subject, ThroughNode } from "./subject.js";
import { Timeline, WITH_MILESTONES } from "./timeline.js";
import { Cycle, resumeRow } from "./wake.js";

const USUAL_MIB = 256;
const FORKS = 10;

export async function measureMicrovm({ rounds, heapsMib }: Settings, lines: Line[]) {
  const node = await startNode({
    runtimes: ["microvm"],
    triesKvm: true,
    gateway: true,
    execArgv: WITH_MILESTONES,
  });
  const subjects: Subject[] = [];
  try {
    const [runtime] = (await node.api.getNodeInfo({})).runtimes;
    const isKvm = runtime?.capabilities?.hardwareIsolation;
    const image = await nodeImage();
    const digest = (await node.pull(image))?.digest ?? "";
    const samples = new Samples();
    const resumes = new Timeline(node, "The reply to the client, and the workload's first reply");
    const timelines = { resumes, pauses: new Timeline(node, "") };
    const entries: { subject: Subject; cycle: Cycle }[] = [];
    let template = "";
    for (const heapMib of heapsMib) {
      const ours = await ThroughNode.create(node, image, heapMib);
      const resources = required((await node.get(ours.id)).resources, "an instance's resources");
      const byHand = await QemuByHand.create(join(node.dir, `by-hand-${heapMib}`), {
        heapMib,
        accelerator: isKvm ? "kvm" : "tcg",
        image: new ImageStore(join(node.dataDir, "images")).packedPath(digest, PACKED_IMAGE),
        ramMib: vmMemoryMib(resources),
        cpus: resources.vcpu,
      });
      subjects.push(ours, byHand);
      const isUsual = heapMib === USUAL_MIB;
      const cycles = await Promise.all([
        Cycle.begin(ours, OURS, heapMib, isUsual ? timelines : undefined),
        Cycle.begin(byHand, BASELINE, heapMib),
      ]);
      entries.push({ subject: ours, cycle: cycles[0] }, { subject: byHand, cycle: cycles[1] });
      if (isUsual) template = await node.snapshot(ours.id);
    }

    samples.aim(resumeRow(USUAL_MIB, "warm"), { times: 1.4 });
    for (let round = 0; round < rounds; round++) {
      // A cold resume leaves most of the memory unread, which the dirtying then makes up for.
      for (const cache of round % 3 === 0 ? (["warm", "cold"] as const) : (["warm"] as const)) {
        for (const { subject, cycle } of entries) {
          await ask(subject.address, "dirty");
          await cycle.run(samples, cache);
        }
      }
    }
    for (const subject of subjects.splice(0)) await subject.close(true);
    if (template) await measureForks(node, template, samples);
    for (const side of [OURS, BASELINE]) {
      lines.push({
        group: isKvm ? "microvm" : "microvm, emulated",
        isBaseline: side === BASELINE,
        points: heapsMib.map((mib) => [mib, samples.median(resumeRow(mib, "warm"), side)]),
      });
    }
    return [runtime?.healthDetail, samples.table(), await resumes.table("Resume")].join("\n\n");
  } finally {
    for (const subject of subjects) await subject.close();
    await node.close();
  }
}

async function measureForks(node: TestNode, snapshotId: string, samples: Samples): Promise<void> {
  const ids: string[] = [];
  while (ids.length < FORKS) {
    await samples.time(`Fork to first reply, ${USUAL_MIB} MiB`, OURS, async () => {
      const { instanceId } = await node.fork(snapshotId, { requireCow: true });
      ids.push(instanceId);
      await firstReply((await node.get(instanceId)).network?.address ?? "");
    });
    // An emulator translates for some seconds, which the next fork should not be charged for.
    await setTimeout(4000);
  }
  // By now the node has also asked each for its logs and its limits.
  const row = samples.aim(`Private memory of each of ${FORKS} forks, MiB`, { most: 50 });
  for (const id of ids) {
    const files = await Promise.all(pidsOf(id).map((pid) => readFile(`/proc/${pid}/smaps`)));
    const mappings = files.join("").split(/\n(?=[\da-f]+-)/);
    const privateMib = (heading: RegExp) =>
      mappings
        .filter((mapping) => heading.test(mapping))
        .flatMap((mapping) => [...mapping.matchAll(/^Private_\w+: +(\d+)/gm)])
        .reduce((sum, [, kib]) => sum + Number(kib) / 1024, 0);
    samples.add(row, OURS, privateMib(/^/));
    samples.add("Of that, the emulator's translated code", OURS, privateMib(/^\S+ rwxp /));
    // The file was mapped under a name that has since been unmounted.
    samples.add("Of that, the guest's memory", OURS, privateMib(/^\S+ rw-p .* \/\n/));
  }
}
