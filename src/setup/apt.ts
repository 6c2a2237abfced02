import { messageOf } from "../core/errors.js";
import { readIfPresent } from "../host/files.js";
import { run } from "../host/programs.js";
import type { Say } from "./report.js";

const APT_TIMEOUT_MS = 900_000;

export interface Distribution {
  /** Whether it is Debian, Ubuntu or derived from them. */
  usesApt: boolean;
  /** Such as `bookworm`. */
  codename: string;
}

export async function hostDistribution(): Promise<Distribution> {
  const release = (await readIfPresent("/etc/os-release")) ?? "";
  return {
    usesApt: /^ID(_LIKE)?=.*\b(debian|ubuntu)\b/m.test(release),
    codename: /^VERSION_CODENAME="?([a-z]+)/m.exec(release)?.[1] ?? "",
  };
}

export function aptGet(args: string[], cwd?: string): Promise<string> {
  // A new machine is often still busy with its own first upgrade.
  return run("apt-get", ["-qq", "-o", "DPkg::Lock::Timeout=300", ...args], {
    env: { DEBIAN_FRONTEND: "noninteractive" },
    timeoutMs: APT_TIMEOUT_MS,
    cwd,
  });
}

/** One broken source fails the whole update, though the others may well have what is needed. */
export async function updatePackageLists(say: Say): Promise<void> {
  await aptGet(["update"]).catch((error) => {
    say(`Going on with the package lists that apt has, because ${messageOf(error)}`);
  });
}
