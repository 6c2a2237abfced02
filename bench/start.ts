import { setTimeout } from "node:timers/promises";
import { run } from "../src/host/programs.js";
import type { InstanceHandle } from "../src/sdk/index.js";
import { startEngine } from "../test/support/docker.js";
import { SERVER_SOURCE } from "../test/support/workload.js";
import type { Rig } from "./rig.js";
import { RunscByHand } from "./runsc-by-hand.js";
import { BASELINE, OURS } from "./samples.js";
import { firstReply, SETTLE_MS } from "./subject.js";

const [BRIDGE, CONTAINER] = ["192.0.2.129/25", "192.0.2.131"];
const SPEC = { command: ["/usr/bin/node", "-e", SERVER_SOURCE], env: { HEAP_MIB: "16" } };
const WARM_UP = "for (const began = Date.now(); Date.now() - began < 2000; );";

async function answering(starting: Promise<InstanceHandle>): Promise<InstanceHandle> {
  const box = await starting;
  await firstReply((await box.get()).network?.address ?? "");
  return box;
}

/** From nothing but a pulled image, beside Docker with its default network. */
export async function measureColdStart(rig: Rig) {
  const { node, barista, image, rootfs, runsc, samples, rounds } = rig;
  const lockFile = `${node.dir}/xtables.lock`;
  const engine = await startEngine({ cidr: BRIDGE, iptables: "iptables-nft", lockFile });
  try {
    await run("tar", ["-C", rootfs, "-cf", `${node.dir}/image.tar`, "."]);
    engine.docker("import", `${node.dir}/image.tar`, "server");
    // A bridge that has just got its first port is slow to come up, which Docker would be charged for.
    engine.docker("run", "-d", "server", "/usr/bin/node", "-e", "setInterval(() => {}, 1e9)");
    const row = samples.aim("Cold start to ready, 16 MiB", { times: 1.25 });
    for (let round = 0; round < rounds; round++) {
      const ours = () => answering(barista.run(image, SPEC));
      await (await samples.time(row, OURS, ours)).destroy();
      await setTimeout(SETTLE_MS);
      await samples.time(row, BASELINE, () => {
        engine.docker("run", "-d", "--name=server", "-e", "HEAP_MIB=16", "server", ...SPEC.command);
        return firstReply(CONTAINER);
      });
      engine.docker("rm", "--force", "server");
      const byHand = await RunscByHand.create(runsc, `${node.dir}/by-hand`, rootfs, 16);
      await setTimeout(SETTLE_MS);
      await samples
        .time("The same with `runsc run` by hand", BASELINE, () => byHand.start())
        .finally(() => byHand.close());
      await setTimeout(SETTLE_MS);
    }
  } finally {
    await engine.close();
    await run("ip", ["link", "delete", "docker0"]);
  }
  return undefined;
}

export async function measureTemplate({ barista, image, samples, rounds }: Rig) {
  const spec = { ...SPEC, command: ["/usr/bin/node", "-e", WARM_UP + SERVER_SOURCE] };
  const row = samples.aim("Start from a 16 MiB template that warms up for 2 s", { times: 0.15 });
  const builder = await answering(barista.run(image, spec));
  const { snapshotId } = await builder.createSnapshot();
  await builder.destroy({ keepSnapshots: true });
  const sides = {
    [OURS]: () => barista.runFrom(snapshotId),
    [BASELINE]: () => barista.run(image, spec),
  };
  for (let round = 0; round < rounds; round++) {
    for (const [side, start] of Object.entries(sides)) {
      await setTimeout(SETTLE_MS);
      await (await samples.time(row, side, () => answering(start()))).destroy();
    }
  }
  return undefined;
}
