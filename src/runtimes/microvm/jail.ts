import { closeSync } from "node:fs";
import { chown, mkdir, stat, symlink, writeFile } from "node:fs/promises";
import type { Cgroup } from "../../host/cgroup.js";
import { NOTHING } from "../../host/child.js";
import { listenAt } from "../../host/descriptors.js";
import { readIfPresent } from "../../host/files.js";
import { kill, pollUntil } from "../../host/processes.js";
import { SEARCH_PATH, start } from "../../host/programs.js";
import type { RunDir } from "../local/run-dir.js";

const KILL_TIMEOUT_MS = 60_000;
/** No distribution gives out the user ids from here up. */
const FIRST_USER = 0x7000_0000;

/** The console goes through `tail`, so that a guest cannot fill the host with it. */
const SCRIPT = `
set -e
exec 2>launcher.log
for file in $CGROUP_FILES; do echo 0 >"$file"; done
mount --no-mtab --all --fstab fstab
if [ -n "$KVM" ]; then
  mount --no-mtab -t tmpfs -o mode=755 tmpfs jail/dev
  cp -a /dev/kvm jail/dev
  chown "$USER_ID" jail/dev/kvm
fi
sh -c 'echo $$ >sandbox.pid && exec "$@"' qemu \\
  prlimit --fsize="$FILE_BYTES" --core=0 unshare --net --ipc --root=jail --setgid="$USER_ID" --setuid="$USER_ID" -- \\
  /bundle/qemu/loader --inhibit-cache --library-path /bundle/qemu/lib /bundle/qemu/qemu "$@" 2>&1 |
  tail -c 8000 >console.log
`;

/** Each machine runs as a user of its own, so that it can neither signal nor read another. */
export function userFor(address: string): number {
  return FIRST_USER + Buffer.from(address.split(".").map(Number)).readUIntBE(1, 3);
}

/**
 * Where one QEMU runs: as a user with no privileges, with no network but its tap device, and in a
 * root folder that holds only its own files. That folder belongs to root, so QEMU cannot add to it.
 */
export class Jail {
  /** QEMU may write its files, and not make them larger than the largest is. */
  #fileBytes = 0;

  constructor(
    readonly dir: RunDir,
    readonly cgroup: Cgroup,
    readonly user: number,
  ) {}

  /** Files appear in the jail under their names here. QEMU's user owns the `writable` ones, but not the `shared`. */
  async prepare(
    bundle: string,
    readOnly: Record<string, string> = {},
    writable: Record<string, string> = {},
    shared: Record<string, string> = {},
  ) {
    const { dir, user } = this;
    const files = { ...readOnly, ...writable, ...shared };
    const bound = Object.entries({ bundle, ...files });
    const fstab = bound.map(([name]) => {
      const access = name in writable || name in shared ? "rw" : "ro";
      return `${dir.file(name)} ${dir.file(`jail/${name}`)} none bind,nosuid,nodev,${access} 0 0\n`;
    });
    for (const path of Object.values(writable)) {
      this.#fileBytes = Math.max(this.#fileBytes, (await stat(path)).size);
    }
    await mkdir(dir.path, { recursive: true, mode: 0o700 });
    await mkdir(dir.file("jail/bundle"), { recursive: true });
    await Promise.all([
      mkdir(dir.file("jail/dev")),
      writeFile(dir.file("fstab"), fstab.join("")),
      ...bound.map(([name, path]) => symlink(path, dir.file(name))),
      ...Object.keys(files).map((name) => writeFile(dir.file(`jail/${name}`), "")),
      ...Object.values(writable).map((path) => chown(path, user, user)),
    ]);
  }

  /**
   * Starts QEMU, detached. It inherits its monitor's socket as descriptor 3, and then these, among
   * which may be a disk of `diskBytes`.
   */
  start(args: string[], usesKvm: boolean, descriptors: number[] = [], diskBytes = 0n): void {
    const { dir, cgroup, user } = this;
    const listener = listenAt(monitorPath(dir));
    try {
      start(
        "unshare",
        ["--mount", "--propagation=slave", "sh", "-c", SCRIPT, "launcher", ...args],
        {
          cwd: dir.path,
          isSessionLeader: true,
          descriptors: [NOTHING, NOTHING, NOTHING, listener, ...descriptors],
          env: {
            PATH: SEARCH_PATH,
            CGROUP_FILES: cgroup.joinFiles().join(" "),
            FILE_BYTES: String(Math.max(this.#fileBytes, Number(diskBytes))),
            USER_ID: String(user),
            KVM: usesKvm ? "yes" : "",
            QEMU_MODULE_DIR: "/bundle/qemu/lib",
          },
        },
      );
    } finally {
      closeSync(listener);
    }
  }

  /** Ends QEMU, and returns the last that it or its guest printed. */
  async lastOutput(): Promise<string> {
    const { dir, cgroup } = this;
    await pollUntil("QEMU to end", KILL_TIMEOUT_MS, async () => {
      const [qemu, pids] = await Promise.all([dir.pid("sandbox"), cgroup.pids()]);
      if (qemu && pids.includes(qemu)) kill(qemu);
      return pids.length === 0;
    });
    const logs = ["launcher.log", "console.log"].map((name) => readIfPresent(dir.file(name)));
    const text = (await Promise.all(logs)).join("");
    // A panic's dump would crowd out its cause. The guest is untrusted, and the text goes to a terminal.
    const untilPanic = text.replace(/(Kernel panic[^\n]*).*/s, "$1");
    return untilPanic
      .replace(/[^\n -~]/g, "")
      .slice(-2000)
      .trim();
  }
}

export function monitorPath(dir: RunDir): string {
  return dir.file("monitor");
}

export function killAll(cgroup: Cgroup): Promise<void> {
  return pollUntil("QEMU to end", KILL_TIMEOUT_MS, async () => {
    const pids = await cgroup.pids();
    pids.forEach(kill);
    return pids.length === 0;
  });
}
