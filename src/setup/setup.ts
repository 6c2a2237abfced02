import { fileURLToPath } from "node:url";
import { sqliteVersion } from "../host/sqlite.js";
import {
  checkArchitecture,
  findInstallation,
  KERNEL_DIR,
} from "../runtimes/microvm/installation.js";
import { findRunsc, RUNSC_INSTALL_DIR, type RunscBinary } from "../runtimes/runsc/binary.js";
import { aptGet, hostDistribution, updatePackageLists } from "./apt.js";
import { ensureGuestKernel } from "./guest-kernel.js";
import { GVISOR_RELEASE_URL } from "./gvisor-release.js";
import { describeRunsc, ensureRunsc } from "./install-runsc.js";
import { hostError, type Say } from "./report.js";
import { MICROVM_REQUIREMENTS, program, REQUIREMENTS, type Requirement } from "./requirements.js";
import { installService, requireSystemd } from "./service.js";

const CLI = fileURLToPath(new URL("../cli/main.js", import.meta.url));

export interface SetupOptions {
  /** Ask only apt, and never gVisor's own download site. */
  fromDistribution: boolean;
  /** Also install what the microvm runtime needs. */
  microvm: boolean;
  /** Also install the systemd unit, and start or restart it. */
  service?: boolean;
  say: Say;
}

/** Installs what the host lacks. A second run only upgrades runsc, and restarts the service if asked. */
export async function setup(options: SetupOptions): Promise<void> {
  const { fromDistribution, microvm, service, say } = options;
  if (process.platform !== "linux") {
    throw hostError(
      `A node needs Linux, and this is ${process.platform}. Use a Linux machine or VM.`,
    );
  }
  if (process.geteuid?.() !== 0) {
    throw hostError('Installing programs needs root. Run "sudo barista setup".');
  }
  if (microvm) checkArchitecture();
  if (service) requireSystemd();
  // Only npm can mend this, so say it before anything is installed.
  sqliteVersion();
  const wanted = [
    ...REQUIREMENTS,
    // gVisor's release comes compressed with bzip2.
    ...(fromDistribution ? [] : [program("bzip2")]),
    ...(microvm ? MICROVM_REQUIREMENTS : []),
  ];
  await installMissing(wanted, (await hostDistribution()).usesApt, say);
  const runsc = await chooseRunsc(fromDistribution, say);
  say(`runsc is ${describeRunsc(runsc)}`);
  if (microvm) {
    await ensureGuestKernel(KERNEL_DIR, say);
    say(`microvm has ${(await findInstallation()).description}.`);
  }
  if (service) {
    const named = process.env.BARISTA_RUNSC ? runsc.path : undefined;
    await installService({ command: [process.execPath, CLI], runsc: named }, say);
  }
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
    throw hostError(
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
