import { setTimeout } from "node:timers/promises";
import type { InstanceHandle } from "../src/sdk/index.js";
import { siteAt } from "../test/gateway/web.js";
import { SERVER_SOURCE } from "../test/support/workload.js";
import type { Rig } from "./rig.js";
import { RunscByHand } from "./runsc-by-hand.js";
import { BASELINE, OURS } from "./samples.js";
import { SETTLE_MS } from "./subject.js";
import { Timeline } from "./timeline.js";

const PORT = 8000;
const SPEC = {
  command: ["/usr/bin/node", "-e", SERVER_SOURCE],
  env: { HEAP_MIB: "16" },
  ports: [PORT],
};
const WARM_UP = "for (const began = Date.now(); Date.now() - began < 2000; );";

async function answering({ node }: Rig, starting: Promise<InstanceHandle>) {
  const box = await starting;
  await siteAt(node.gateway, `${PORT}-${box.id}.localhost`).json("/state");
  return box;
}

/** From nothing but a pulled image to the first reply through the gateway. */
export async function measureColdStart(rig: Rig) {
  const { node, barista, image, rootfs, runsc, samples, rounds } = rig;
  const row = samples.aim("Cold start, 16 MiB", { times: 1.4 });
  const timeline = new Timeline(node, "The workload starts, and replies through the gateway");
  const ours = () => answering(rig, barista.run(image, SPEC));
  // This warms what a long-lived node has warm already.
  await (await ours()).destroy();
  for (let round = 0; round < rounds; round++) {
    await setTimeout(SETTLE_MS);
    await (await samples.time(row, OURS, () => timeline.follow(ours))).destroy();
    const byHand = await RunscByHand.create(runsc, `${node.dir}/by-hand`, rootfs, 16);
    await setTimeout(SETTLE_MS);
    await samples.time(row, BASELINE, () => byHand.start()).finally(() => byHand.close());
  }
  return timeline.table("Cold start");
}

export async function measureTemplate(rig: Rig) {
  const { barista, image, samples, rounds } = rig;
  const spec = { ...SPEC, command: ["/usr/bin/node", "-e", WARM_UP + SERVER_SOURCE] };
  const row = samples.aim("Start from a 16 MiB template that warms up for 2 s", { times: 0.15 });
  const builder = await answering(rig, barista.run(image, spec));
  const { snapshotId } = await builder.createSnapshot();
  await builder.destroy({ keepSnapshots: true });
  const sides = {
    [OURS]: () => barista.runFrom(snapshotId, { ports: [PORT] }),
    [BASELINE]: () => barista.run(image, spec),
  };
  for (let round = 0; round < rounds; round++) {
    for (const [side, start] of Object.entries(sides)) {
      await setTimeout(SETTLE_MS);
      await (await samples.time(row, side, () => answering(rig, start()))).destroy();
    }
  }
  return undefined;
}
