import { chmod, mkdir, realpath } from "node:fs/promises";
import { dirname, join } from "node:path";
import { messageOf } from "../core/errors.js";
import { readIfPresent, remove, renameDurably, syncPath, writeDurably } from "../host/files.js";
import { CURRENT_RUNSC_RELEASE, inspectRunsc, type RunscBinary } from "../runtimes/runsc/binary.js";
import { distributionRelease, fetchDistributionRunsc } from "./distribution-runsc.js";
import { fetchGvisorRelease, publishedChecksum } from "./gvisor-release.js";
import { hostError, type Say } from "./report.js";
import { withStaging } from "./staging.js";

/** Says which download is installed, so that setup need not fetch it again to compare. */
const RECORD_FILE = "release-1.txt";

export interface InstallRunscOptions {
  /** The usable runsc that the host has already, if any. */
  present?: RunscBinary;
  installDir: string;
  /** Where gVisor's releases are. Without it, only the distribution is asked. */
  releaseUrl?: string;
  say: Say;
}

/**
 * Leaves the host with the best runsc to be had: gVisor's latest release, else what it had, else
 * apt's. A current one that is installed elsewhere is the operator's to upgrade.
 */
export async function ensureRunsc(options: InstallRunscOptions): Promise<RunscBinary> {
  const { present, installDir, releaseUrl, say } = options;
  const isOurs =
    present?.path === join(await realpath(installDir).catch(() => installDir), "runsc");
  if (present && !isOurs && present.release >= CURRENT_RUNSC_RELEASE) return present;

  if (releaseUrl) {
    try {
      return await withStaging(installDir, (dir) => installRelease(releaseUrl, dir, options));
    } catch (error) {
      say(`gVisor's release was not installed: ${messageOf(error)}`);
      say(present ? "Keeping the runsc that is there." : "Falling back on the distribution's.");
    }
  }
  if (present && !(isOurs && (await distributionRelease()) > present.release)) return present;

  try {
    return await withStaging(installDir, async (dir) =>
      installFiles(await inspectRunsc(await fetchDistributionRunsc(dir, say)), installDir),
    );
  } catch (error) {
    if (present) {
      say(`Keeping the runsc that is there, because ${messageOf(error)}`);
      return present;
    }
    throw hostError(
      `runsc cannot be installed from the distribution: ${messageOf(error)}. Run "sudo barista ` +
        `setup" with no options where gVisor's releases can be reached, or unpack one into ${installDir}.`,
      error,
    );
  }
}

async function installRelease(
  releaseUrl: string,
  staging: string,
  { present, installDir, say }: InstallRunscOptions,
): Promise<RunscBinary> {
  const checksum = await publishedChecksum(releaseUrl, staging);
  const recordPath = join(installDir, RECORD_FILE);
  const record = ({ version, files }: RunscBinary) =>
    `${[checksum, version, ...Object.keys(files)].join("\n")}\n`;
  if (present && (await readIfPresent(recordPath)) === record(present)) return present;

  say(`Downloading gVisor's current release from ${releaseUrl}.`);
  const offered = await inspectRunsc(await fetchGvisorRelease(releaseUrl, checksum, staging));
  if (present && offered.release < present.release) {
    throw new Error(`it is ${offered.version}, which is older than ${present.version}`);
  }
  const installed = await installFiles(offered, installDir);
  await writeDurably(recordPath, record(installed));
  return installed;
}

/** Each file arrives by a rename, so that nobody runs half of one, and runsc after its helpers. */
async function installFiles({ files }: RunscBinary, installDir: string): Promise<RunscBinary> {
  for (const [name, staged] of Object.entries(files).reverse()) {
    const target = join(installDir, name);
    await mkdir(dirname(target), { recursive: true });
    await chmod(staged, 0o755);
    await syncPath(staged);
    await renameDurably(staged, target);
  }
  // runsc refuses a helper that is left from another release.
  const path = join(installDir, "runsc");
  for (const [name, helper] of Object.entries((await inspectRunsc(path)).files)) {
    if (!files[name]) await remove(helper);
  }
  return inspectRunsc(path);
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
