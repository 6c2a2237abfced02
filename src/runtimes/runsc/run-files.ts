import { mkdir, symlink, writeFile } from "node:fs/promises";
import { guestCommand } from "../../bundles/index.js";
import { MEMORY_STAT_FILE } from "../../core/guest-layout.js";
import { required } from "../../core/required.js";
import { Kernel } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { writeBootstrap } from "../boot-inputs.js";
import { guestLimits } from "../limits.js";
import type { LocalBootInputs } from "../local/local-runtime.js";
import type { Paths } from "../local/paths.js";
import type { Sandbox } from "../runtime.js";
import { traitsOf } from "./bundle.js";
import { containerConfig, startFlags } from "./config.js";
import { rootMounts } from "./disk.js";
import { Guards, needsGuards } from "./legacy/guards.js";

/** Writes all that the launcher reads into the sandbox's run folder. */
export async function writeRunFiles(sandbox: Sandbox, paths: Paths, inputs: LocalBootInputs) {
  const dir = paths.runDir(sandbox.instanceId);
  const { instanceId, address, resources } = sandbox;
  const { bundles, images, network } = inputs;
  const bundle = bundles.path(sandbox.bundleRef);
  const image = required(await images.get(sandbox.imageDigest), "the instance's image");
  const hostname = instanceId.toLowerCase();
  const link = network.planLink(sandbox);
  const files = network.guestFiles(hostname, sandbox.guestAddress);
  const traits = await traitsOf(bundles, sandbox.bundleRef);
  const isOld = needsGuards(traits.release);
  const kernel = isOld ? Kernel.OLD_GVISOR : Kernel.GVISOR;
  const bootstrap = {
    ...sandbox.bootstrap,
    ...guestLimits(kernel, resources),
    files,
    hostEntropyAndClock: true,
  };
  const mounts = [
    ...rootMounts(dir),
    // runsc tells the guest the total that it reads here.
    `${dir.file("meminfo")} /proc/meminfo none bind 0 0`,
    ...(isOld ? [Guards.mount] : []),
  ];
  const config = containerConfig(dir, {
    hostname,
    resources,
    traits,
    ...(await guestCommand(bundle)),
  });

  await Promise.all(["disk", "rootfs", "boot"].map((name) => mkdir(dir.file(name))));
  await Promise.all([
    symlink(bundle, dir.file("bundle")),
    symlink(image.rootfs, dir.file("image")),
    symlink(paths.cgroup(instanceId).file("memory.stat"), dir.file(MEMORY_STAT_FILE)),
    writeFile(dir.file(`boot/${MEMORY_STAT_FILE}`), ""),
    writeFile(dir.file("fstab"), `${mounts.join("\n")}\n`),
    writeFile(dir.file("meminfo"), `MemTotal: ${resources.memMib * 1024n} kB\n`),
    writeFile(dir.file("flags"), `${startFlags(traits).join(" ")}\n`),
    writeFile(dir.file("link"), network.linkName(address)),
    writeFile(dir.file("host.ip"), link.host),
    writeFile(dir.file("guest.ip"), link.guest),
    writeFile(dir.file("config.json"), JSON.stringify(config)),
    writeBootstrap(dir.file("boot"), bootstrap),
  ]);
}
