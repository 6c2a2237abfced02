import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { basename, join } from "node:path";
import type { BundleFiles } from "../../bundles/index.js";
import { BaristaError } from "../../core/errors.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { namesIn } from "../../host/files.js";
import { sharedLibrariesOf } from "../../host/libraries.js";
import { ARCH } from "../../host/machine.js";
import { findProgram, run } from "../../host/programs.js";

export const QEMU = "qemu-system-x86_64";
/** Holds `vmlinuz`, `release`, `busybox`, and `modules/`, whose names sort in the order of loading. */
export const KERNEL_DIR = "/usr/local/lib/barista/microvm";

const FIRMWARE = ["bios-microvm.bin", "linuxboot_dma.bin", "kvmvapic.bin"];
/** Some builds of QEMU keep the emulator in a module. */
const EMULATOR_MODULE = "accel-tcg-x86_64.so";
const MODULE_DIRS = ["/usr/lib/x86_64-linux-gnu/qemu", "/usr/lib64/qemu", "/usr/lib/qemu"];

/** The QEMU and the guest kernel that this host has. */
export interface Installation {
  /** Such as "QEMU 7.2.22 with Linux 6.1.0-59-cloud-amd64". */
  description: string;
  /** All that a machine needs of the host, laid out as in a bundle. */
  files: BundleFiles;
}

export async function findInstallation(kernelDir = KERNEL_DIR): Promise<Installation> {
  checkArchitecture();
  const qemu = findProgram(QEMU) ?? missing(QEMU);
  if (!findProgram("mkfs.erofs")) missing("mkfs.erofs");
  if (!existsSync(kernelDir)) missing("A kernel for microVMs");
  const [version, firmwareDirs, { loader, libraries }, release, modules] = await Promise.all([
    run(qemu, ["--version"]),
    run(qemu, ["-L", "help"]).then((listing) => listing.trim().split("\n")),
    sharedLibrariesOf(qemu),
    readFile(join(kernelDir, "release"), "utf8"),
    namesIn(join(kernelDir, "modules")),
  ]);
  const firmware = FIRMWARE.map((name) => findIn(firmwareDirs, name) ?? missing(`QEMU's ${name}`));
  const emulator = findIn(MODULE_DIRS, EMULATOR_MODULE);
  const under = (folder: string, paths: string[]) =>
    Object.fromEntries(paths.map((path) => [`${folder}/${basename(path)}`, path]));
  return {
    description: `QEMU ${/version (\S+)/.exec(version)?.[1]} with Linux ${release.trim()}`,
    files: {
      "qemu/qemu": qemu,
      "qemu/loader": loader,
      ...under("qemu/lib", emulator ? [...libraries, emulator] : libraries),
      ...under("qemu/firmware", firmware),
      vmlinuz: join(kernelDir, "vmlinuz"),
      "initramfs/busybox": join(kernelDir, "busybox"),
      ...under(
        "initramfs/modules",
        modules.map((name) => join(kernelDir, "modules", name)),
      ),
    },
  };
}

export function checkArchitecture(): void {
  if (ARCH === "x86_64") return;
  const message = `microVMs need an x86_64 host, and this one is ${ARCH}. Use runsc or hypeman.`;
  throw new BaristaError(ErrorReason.SUBSTRATE_UNAVAILABLE, message);
}

function findIn(dirs: string[], name: string): string | undefined {
  return dirs.map((dir) => join(dir, name)).find((path) => existsSync(path));
}

function missing(what: string): never {
  const message = `${what} is not installed on this host. Run "sudo barista setup --microvm".`;
  throw new BaristaError(ErrorReason.SUBSTRATE_UNAVAILABLE, message);
}
