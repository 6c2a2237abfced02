import { readFileSync } from "node:fs";
import { join } from "node:path";
import { type BundleFiles, type BundleStore, splitGuestFiles } from "../../bundles/index.js";
import { INIT } from "./initramfs.js";
import type { Installation } from "./installation.js";

const TRAITS_FILE = "machine.json";
/** No times and a fixed id, so that the same files always give the same bytes. */
const PACKER: [string, ...string[]] = [
  "mkfs.erofs",
  ...["--quiet", "--all-root", "-T0", "-U", "00000000-0000-0000-0000-000000000000"],
];

/** KVM runs the guest on the processor. TCG is QEMU's emulator. */
export type Accelerator = "kvm" | "tcg";

interface Traits {
  /** The version of the machine's set of devices. Saved state loads only into the set that it came from. */
  format: 1;
  accelerator: Accelerator;
}

/** Stores QEMU, the kernel and the initramfs's files with the guest agent, and returns the ref. */
export function addBundle(
  bundles: BundleStore,
  installation: Installation,
  accelerator: Accelerator,
  guest?: BundleFiles,
): Promise<string> {
  const traits: Traits = { format: 1, accelerator };
  const agent = guest && splitGuestFiles(guest);
  return bundles.add({
    ...installation.files,
    "initramfs/init": Buffer.from(INIT),
    [TRAITS_FILE]: Buffer.from(JSON.stringify(traits)),
    ...(agent && { ...agent.command, "agent.erofs": { files: agent.inside, packer: PACKER } }),
  });
}

export function acceleratorOf(bundlePath: string): Accelerator {
  const traits: Traits = JSON.parse(readFileSync(join(bundlePath, TRAITS_FILE), "utf8"));
  return traits.accelerator;
}
