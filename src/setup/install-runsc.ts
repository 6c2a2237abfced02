import { chmod, mkdir, mkdtemp } from "node:fs/promises";
import { dirname, join } from "node:path";
import { BaristaError, messageOf } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { remove, renameDurably, syncPath } from "../host/files.js";
import { CURRENT_RUNSC_RELEASE, inspectRunsc, type RunscBinary } from "../runtimes/runsc/binary.js";
import type { Say } from "./apt.js";
import { fetchDistributionRunsc } from "./distribution-runsc.js";
import { fetchGvisorRelease } from "./gvisor-release.js";

export interface InstallRunscOptions {
  /** The usable runsc that the host has already, if any. */
  present?: RunscBinary;
  installDir: string;
  /** Where gVisor's releases are. Without it, only the distribution is asked. */
  releaseUrl?: string;
  say: Say;
}

/** Leaves the host with the best runsc to be had: gVisor's release, else what it had, else apt's. */
export async function ensureRunsc(options: InstallRunscOptions): Promise<RunscBinary> {
  const { present, installDir, releaseUrl, say } = options;
  if (present && present.release >= CURRENT_RUNSC_RELEASE) return present;

  if (releaseUrl) {
    say(`Downloading gVisor's current release from ${releaseUrl}.`);
    try {
      return await install(installDir, (dir) => fetchGvisorRelease(releaseUrl, dir));
    } catch (error) {
      say(`gVisor's release was not installed: ${messageOf(error)}`);
      say(present ? "Keeping the runsc that is there." : "Falling back on the distribution's.");
    }
  }
  if (present) return present;

  try {
    return await install(installDir, (dir) => fetchDistributionRunsc(dir, say));
  } catch (error) {
    throw new BaristaError(
      ErrorReason.SUBSTRATE_UNAVAILABLE,
      `runsc cannot be installed from the distribution: ${messageOf(error)}. Run "sudo barista ` +
        `setup" with no options where gVisor's releases can be reached, or unpack one into ${installDir}.`,
      { cause: error },
    );
  }
}

/** Each file arrives by a rename, so that nobody runs half of one, and runsc after its helpers. */
async function install(
  installDir: string,
  fetchInto: (dir: string) => Promise<string>,
): Promise<RunscBinary> {
  await mkdir(installDir, { recursive: true });
  const staging = await mkdtemp(join(installDir, ".staging-"));
  try {
    // apt downloads as a user of its own.
    await chmod(staging, 0o755);
    const { files } = await inspectRunsc(await fetchInto(staging));
    for (const [name, staged] of Object.entries(files).reverse()) {
      const target = join(installDir, name);
      await mkdir(dirname(target), { recursive: true });
      await chmod(staged, 0o755);
      await syncPath(staged);
      await renameDurably(staged, target);
    }
  } finally {
    await remove(staging);
  }
  return inspectRunsc(join(installDir, "runsc"));
}

/** Names a runsc, and says what an old one costs. */
export function describeRunsc({ version, path, release }: RunscBinary): string {
  const name = `${version} at ${path}`;
  if (release >= CURRENT_RUNSC_RELEASE) return `${name}, a current release.`;
  return (
    `${name}, an old release. It works, but Barista has to guard every pause against its known ` +
    "faults, so pausing and resuming are slower, and it lacks gVisor's later security fixes. " +
    '"sudo barista setup" installs the current release where that can be downloaded.'
  );
}
