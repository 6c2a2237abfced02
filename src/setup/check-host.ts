import { closeSync } from "node:fs";
import { mkdtemp, readFile } from "node:fs/promises";
import { release, tmpdir } from "node:os";
import { basename, join } from "node:path";
import { BundleStore } from "../bundles/index.js";
import { messageOf } from "../core/errors.js";
import { openFuse } from "../disks/server-process.js";
import { CONTROLLERS } from "../host/cgroup.js";
import { readIfPresent, remove } from "../host/files.js";
import { ARCH } from "../host/machine.js";
import { findProgram, missingProgram, run } from "../host/programs.js";
import { sqliteVersion } from "../host/sqlite.js";
import { Paths } from "../runtimes/local/paths.js";
import { chooseAccelerator } from "../runtimes/microvm/accelerator.js";
import { findInstallation } from "../runtimes/microvm/installation.js";
import { findRunsc } from "../runtimes/runsc/binary.js";
import { describeRunsc } from "./install-runsc.js";
import { REQUIREMENTS, type Requirement } from "./requirements.js";

const IN_A_CONTAINER = "In a container, run it privileged.";

export interface HostCheck {
  ok: boolean;
  check: string;
  /** What was found, or on failure the fix. */
  detail: string;
}

/** A probe returns what it found, or throws the fix. */
type Probe = () => string | Promise<string>;

/**
 * Checks everything that a node needs of its host, and changes nothing on it. By default that includes
 * the trial boot of a microVM, which takes ten seconds where KVM hangs.
 */
export async function checkHost({ triesMicrovm = true } = {}): Promise<HostCheck[]> {
  if (process.platform !== "linux") {
    const detail = `This is ${process.platform}. Run the node on a Linux machine or VM.`;
    return [{ ok: false, check: "Linux", detail }];
  }
  const isRoot = process.geteuid?.() === 0;
  const probes: Record<string, Probe> = {
    Linux: () => `${release()} on ${ARCH}`,
    root: () => (isRoot ? "yes" : fail('Sandboxes need root. Run "sudo barista doctor".')),
    "Node.js": nodeVersion,
    SQLite: sqliteVersion,
    ...Object.fromEntries(REQUIREMENTS.map((needed) => [needed.name, () => pathOf(needed)])),
    runsc: async () => describeRunsc(await findRunsc()),
    cgroups,
    // Without root these would fail for that reason alone.
    ...(isRoot && { overlayfs, "loop devices": loopDevices, "network namespaces": networking }),
    ...(isRoot && { FUSE: fuse }),
    ...(isRoot && triesMicrovm && { microvm }),
    Docker: () => `optional, for the fake runtime: ${findProgram("docker") ?? "not installed"}`,
  };

  const results: HostCheck[] = [];
  for (const [check, probe] of Object.entries(probes)) {
    try {
      results.push({ ok: true, check, detail: await probe() });
    } catch (error) {
      results.push({ ok: false, check, detail: messageOf(error) });
    }
  }
  return results;
}

function nodeVersion(): string {
  const isRecent = process.versions.node.localeCompare("20.19", "en", { numeric: true }) >= 0;
  return isRecent ? process.version : fail(`This is ${process.version}. Install 20.19 or later.`);
}

function pathOf({ name, find }: Requirement): string {
  return find() ?? fail(missingProgram(name).message);
}

async function cgroups(): Promise<string> {
  const unified = await readIfPresent("/sys/fs/cgroup/cgroup.controllers");
  const mounts = await readFile("/proc/self/mounts", "utf8");
  const v1 = [...mounts.matchAll(/^\S+ \S+ cgroup (\S+)/gm)].map((match) => match[1]).join(",");
  const enabled = (unified ?? v1).split(/[\s,]+/);
  const missing = CONTROLLERS.filter((controller) => !enabled.includes(controller));
  if (missing.length > 0) {
    fail(
      `These controllers are off: ${missing.join(", ")}. Mount them under /sys/fs/cgroup, or ` +
        `boot with cgroup_enable=${missing[0]}. ${IN_A_CONTAINER}`,
    );
  }
  return `${unified === undefined ? "v1" : "v2"}, with ${CONTROLLERS.join(", ")}`;
}

async function overlayfs(): Promise<string> {
  const dir = await mkdtemp(join(tmpdir(), "barista-doctor-"));
  const script = `mount -t tmpfs probe "$1" && cd "$1" && mkdir lower upper work merged &&
    mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work,redirect_dir=on probe merged`;
  try {
    await run("unshare", ["--mount", "sh", "-c", script, "sh", dir]).catch(advise("overlay"));
  } finally {
    await remove(dir);
  }
  return "a trial mount worked";
}

async function loopDevices(): Promise<string> {
  return `${(await run("losetup", ["--find"]).catch(advise("loop"))).trim()} is free`;
}

function fuse(): string {
  closeSync(openFuse());
  return "/dev/fuse opens";
}

async function networking(): Promise<string> {
  const rules = `add table ip probe
    add chain ip probe out { type nat hook postrouting priority 100; }
    add rule ip probe out masquerade`;
  const script = 'ip link add near type veth peer name far && nft "$1"';
  await run("unshare", ["--net", "sh", "-c", script, "sh", rules]).catch(
    advise("veth nft_chain_nat nft_masq"),
  );
  return "veth and nftables NAT work";
}

/** Neither its absence nor emulation is a failure, since runsc needs none of it. */
async function microvm(): Promise<string> {
  const installation = await findInstallation().catch(messageOf);
  if (typeof installation === "string") return `optional: ${installation}`;
  // Unlike /tmp, this may hold programs on most hosts.
  const dir = await mkdtemp("/var/tmp/barista-doctor-");
  try {
    const inputs = {
      installation,
      bundles: new BundleStore(dir),
      paths: new Paths(basename(dir), dir),
    };
    return `${installation.description}, ${(await chooseAccelerator(inputs)).description}`;
  } finally {
    await remove(dir);
  }
}

function advise(modules: string): (error: unknown) => never {
  return (error) =>
    fail(`Run "sudo modprobe -a ${modules}". ${IN_A_CONTAINER} (${messageOf(error)})`);
}

function fail(fix: string): never {
  throw new Error(fix);
}
