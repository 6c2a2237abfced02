import { mkdir, readdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { run } from "../host/programs.js";
import { OLDEST_RUNSC_RELEASE, releaseOf } from "../runtimes/runsc/binary.js";
import { aptGet, hostDistribution, updatePackageLists } from "./apt.js";
import type { Say } from "./report.js";

const DEBIAN_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg";

/**
 * Unpacks the distribution's runsc in `dir`, and returns its path. It is one static program, so
 * the package itself is not installed.
 */
export async function fetchDistributionRunsc(dir: string, say: Say): Promise<string> {
  const { usesApt, codename } = await hostDistribution();
  if (!usesApt) throw new Error("this is neither Debian nor Ubuntu");
  await updatePackageLists(say);

  let options: string[] = [];
  if (await offersUsableRunsc(options)) {
    say(`Downloading runsc from ${codename} with apt.`);
  } else {
    const tooOld = `${codename} has no runsc of ${OLDEST_RUNSC_RELEASE} or later`;
    const mirror = await debianMirror(codename);
    if (!mirror) throw new Error(tooOld);
    say(`Downloading runsc from ${codename}-backports. The system's apt sources stay as they are.`);
    options = await privateSource(dir, `${mirror} ${codename}-backports main`);
    if (!(await offersUsableRunsc(options))) throw new Error(`${tooOld}, even in its backports`);
  }

  await aptGet([...options, "download", "runsc"], dir);
  const packages = (await readdir(dir)).filter((name) => name.endsWith(".deb"));
  await run("dpkg", ["--extract", ...packages, "package"], { cwd: dir });
  return join(dir, "package/usr/bin/runsc");
}

async function offersUsableRunsc(options: string[]): Promise<boolean> {
  return (await distributionRelease(options)) >= OLDEST_RUNSC_RELEASE;
}

/** The release of the runsc in apt's package lists, or 0 if there is none. */
export async function distributionRelease(options: string[] = []): Promise<number> {
  if (!(await hostDistribution()).usesApt) return 0;
  const policy = await run("apt-cache", [...options, "policy", "runsc"]);
  return releaseOf(/Candidate: (\S+)/.exec(policy)?.[1] ?? "");
}

/** The mirror from which this machine takes Debian itself. */
async function debianMirror(codename: string): Promise<string | undefined> {
  const targets = await aptGet(["indextargets", "--format", "$(ORIGIN) $(CODENAME) $(REPO_URI)"]);
  const prefix = `Debian ${codename} `;
  return targets
    .split("\n")
    .find((line) => line.startsWith(prefix))
    ?.slice(prefix.length);
}

/** Returns the options that make apt see this one source, with its lists kept in `dir`. */
async function privateSource(dir: string, source: string): Promise<string[]> {
  const list = join(dir, "sources.list");
  await writeFile(list, `deb [signed-by=${DEBIAN_KEYRING}] ${source}\n`);
  await mkdir(join(dir, "lists/partial"), { recursive: true });
  await mkdir(join(dir, "cache/archives/partial"), { recursive: true });
  const options = [
    `Dir::Etc::SourceList=${list}`,
    "Dir::Etc::SourceParts=-",
    `Dir::State::Lists=${join(dir, "lists")}`,
    `Dir::Cache=${join(dir, "cache")}`,
  ].flatMap((option) => ["-o", option]);
  await aptGet([...options, "-o", "APT::Update::Error-Mode=any", "update"]);
  return options;
}
