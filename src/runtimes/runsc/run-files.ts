// The run folder is in memory, so a call that waits for a thread would take longer than the write.
import { mkdirSync, symlinkSync, writeFileSync } from "node:fs";
import { guestCommand } from "../../bundles/index.js";
import { MEMORY_STAT_FILE } from "../../core/guest-layout.js";
import { required } from "../../core/required.js";
import { Kernel } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { type Mount, MS } from "../../host/mounts.js";
import { writeBootstrap } from "../boot-inputs.js";
import { guestLimits } from "../limits.js";
import type { LocalBootInputs } from "../local/local-runtime.js";
import type { Place } from "../local/paths.js";
import type { RunDir } from "../local/run-dir.js";
import type { Sandbox } from "../runtime.js";
import type { Traits } from "./bundle.js";
import { containerConfig, MOUNTS_FOLDER } from "./config.js";
import { Guards, needsGuards } from "./legacy/guards.js";

/** The container's configuration has this name until the guest is to run. */
export const CONFIG_DRAFT = "config.draft";

/** Makes a run folder with all that depends on no instance. */
export function makeRunFolder({ dir, cgroup }: Place, bundle: string): void {
  mkdirSync(dir.path, { recursive: true, mode: 0o700 });
  for (const name of ["disk", "rootfs", "boot", MOUNTS_FOLDER]) mkdirSync(dir.file(name));
  symlinkSync(bundle, dir.file("bundle"));
  symlinkSync(cgroup.file("memory.stat"), dir.file(MEMORY_STAT_FILE));
  writeFileSync(dir.file(`boot/${MEMORY_STAT_FILE}`), "");
}

/** Adds the rest of what runsc and the guest read there. */
export async function writeRunFiles(
  dir: RunDir,
  sandbox: Sandbox,
  traits: Traits,
  { bundles, images, network }: LocalBootInputs,
): Promise<void> {
  const { resources, bootResources } = sandbox;
  const [image, command] = await Promise.all([
    images.get(sandbox.imageDigest),
    guestCommand(bundles.path(sandbox.bundleRef)),
  ]);
  const hostname = sandbox.instanceId.toLowerCase();
  const config = containerConfig(dir, { hostname, resources: bootResources, traits, ...command });
  symlinkSync(required(image, "the instance's image").rootfs, dir.file("image"));
  writeFileSync(dir.file("meminfo"), `MemTotal: ${resources.memMib * 1024n} kB\n`);
  writeFileSync(dir.file(CONFIG_DRAFT), JSON.stringify(config));
  await writeBootstrap(dir.file("boot"), {
    ...sandbox.bootstrap,
    ...guestLimits(needsGuards(traits.release) ? Kernel.OLD_GVISOR : Kernel.GVISOR, resources),
    files: network.guestFiles(hostname, sandbox.guestAddress),
    hostEntropyAndClock: true,
  });
}

/** The mounts that change what runsc finds on its host. */
export function hostViewMounts(dir: RunDir, { release }: Traits): Mount[] {
  const offered = dir.file(MOUNTS_FOLDER);
  return [
    // The guest may write to what is mounted below this folder, and never to the host's /run itself.
    { source: offered, target: offered, flags: MS.bind },
    { source: "", target: offered, flags: MS.remount | MS.bind | MS.readOnly },
    // runsc tells the guest the total that it reads here.
    { source: dir.file("meminfo"), target: "/proc/meminfo", flags: MS.bind },
    ...(needsGuards(release) ? [Guards.mount] : []),
  ];
}
