import { BaristaError } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import {
  checkArchitecture,
  findInstallation,
  KERNEL_DIR,
} from "../runtimes/microvm/installation.js";
import { findRunsc, RUNSC_INSTALL_DIR, type RunscBinary } from "../runtimes/runsc/binary.js";
import { aptGet, hostDistribution, type Say, updatePackageLists } from "./apt.js";
import { ensureGuestKernel } from "./guest-kernel.js";
import { GVISOR_RELEASE_URL } from "./gvisor-release.js";
import { describeRunsc, ensureRunsc } from "./install-runsc.js";
import { MICROVM_REQUIREMENTS, program, REQUIREMENTS, type Requirement } from "./requirements.js";

export interface SetupOptions {
  /** Ask only apt, and never gVisor's own download site. */
  fromDistribution: boolean;
  /** Also install what the microvm runtime needs. */
  microvm: boolean;
  say: Say;
}

/** Installs what the host lacks. A second run changes nothing, but to replace an old runsc. */
export async function setup({ fromDistribution, microvm, say }: SetupOptions): Promise<void> {
  if (process.platform !== "linux") {
    throw cannot(`A node needs Linux, and this is ${process.platform}. Use a Linux machine or VM.`);
  }
  if (process.geteuid?.() !== 0) {
    throw cannot('Installing programs needs root. Run "sudo barista setup".');
  }
  if (microvm) checkArchitecture();
  const wanted = [
    ...REQUIREMENTS,
    // gVisor's release comes compressed with bzip2.
    ...(fromDistribution ? [] : [program("bzip2")]),
    ...(microvm ? MICROVM_REQUIREMENTS : []),
  ];
  await installMissing(wanted, (await hostDistribution()).usesApt, say);
  say(`runsc is ${describeRunsc(await chooseRunsc(fromDistribution, say))}`);
  if (!microvm) return;
  await ensureGuestKernel(KERNEL_DIR, say);
  say(`microvm has ${(await findInstallation()).description}.`);
}

export async function installMissing(
  requirements: Requirement[],
  usesApt: boolean,
  say: Say,
): Promise<void> {
  const missing = requirements.filter((requirement) => !requirement.find());
  if (missing.length === 0) return say("The host has every package that Barista needs.");

  const packages = [...new Set(missing.map(({ debianPackage }) => debianPackage))];
  if (!usesApt) {
    throw cannot(
      `This host lacks ${missing.map(({ name }) => name).join(", ")}. Install them with its own ` +
        `package manager (Debian has them in ${packages.join(", ")}), then run setup again.`,
    );
  }
  say(`Installing with apt: ${packages.join(", ")}.`);
  await updatePackageLists(say);
  await aptGet(["install", "--yes", "--no-install-recommends", ...packages]);
}

async function chooseRunsc(fromDistribution: boolean, say: Say): Promise<RunscBinary> {
  // The node would use the one named there, whatever else is installed.
  if (process.env.BARISTA_RUNSC) return findRunsc();
  return ensureRunsc({
    present: await findRunsc().catch(() => undefined),
    installDir: RUNSC_INSTALL_DIR,
    releaseUrl: fromDistribution ? undefined : GVISOR_RELEASE_URL,
    say,
  });
}

function cannot(message: string): BaristaError {
  return new BaristaError(ErrorReason.SUBSTRATE_UNAVAILABLE, message);
}
