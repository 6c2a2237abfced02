import { once } from "node:events";
import { closeSync, openSync } from "node:fs";
import type { Socket } from "node:net";
import { withDeadline } from "../../core/deadline.js";
import { hasErrno } from "../../core/errors.js";
import { milestone } from "../../core/milestones.js";
import { required } from "../../core/required.js";
import type { Cgroup } from "../../host/cgroup.js";
import { NOTHING, PIPE } from "../../host/child.js";
import { readIfPresent } from "../../host/files.js";
import { isRunning, kill, pollUntil } from "../../host/processes.js";
import { SEARCH_PATH, start } from "../../host/programs.js";
import type { RunDir } from "../local/run-dir.js";
import { CONTAINER_ID, runscFlags, TMPFS_FILE } from "./config.js";
import { someCpus, unpin } from "./cpus.js";
import { DEVICE_FD } from "./disk.js";

const LAUNCH_TIMEOUT_MS = 10 * 60_000;
const KILL_TIMEOUT_MS = 60_000;
/**
 * Each time that a threaded program outgrows its table of descriptors, the kernel stalls it for
 * several ticks. With a descriptor this high, each of runsc's processes is born with a large table.
 */
const HIGH_DESCRIPTOR = 1000;

/**
 * The launcher runs in mount and network namespaces of its own, and stays to hold them. The kernel
 * therefore takes the mounts, the loop device and the link away when the sandbox's processes end.
 *
 * It reports to the node on descriptor 3, and waits there for "go" once it has prepared. If the node
 * dies before that, the launcher ends and the guest never runs. Afterwards it needs the node no more.
 * The file "unused" names the memory image for as long as it is certain that the image has not run.
 */
const SCRIPT = `
set -e
for file in $CGROUP_FILES; do echo 0 >"$file"; done
echo $$ >holder.pid
echo $PPID >reaper.pid

exec 4</proc/self/ns/net
{ nsenter --net=/proc/self/fd/5 ip -batch host.ip && ip -batch guest.ip; } &
mount --no-mtab --all --fstab fstab
wait $!
exec 4<&- 5<&- ${DEVICE_FD}<&-
printf %s "$IMAGE" >unused
echo prepared >&3
read -r go <&3
trap '' PIPE

read -r BUNDLE_FLAGS <flags
# The guest can write to what runsc is given as output, so errors come by way of a log.
runsc() { $PIN bundle/runsc/runsc $RUNSC_FLAGS $BUNDLE_FLAGS --log="$PWD/runsc.log" "$@" -detach -pid-file sandbox.pid ${CONTAINER_ID} >/dev/null 2>&1 3>&-; }
if [ -z "$IMAGE" ]; then
  runsc run
else
  : >unused
  runsc restore $RESTORE_FLAGS -image-path "$IMAGE" || {
    # runsc reports its own failures with 128. After a signal, the guest may have run.
    [ $? -gt 128 ] || printf %s "$IMAGE" >unused
    exit 1
  }
fi
: >running
echo running >&3 || true
# The memory image will have what this file holds, so the disk need not keep it.
rm -f disk/${TMPFS_FILE} || true
exec sleep infinity 3>&-
`;

export interface Launch {
  dir: RunDir;
  cgroup: Cgroup;
  /** The disk's loop device. */
  deviceFd: number;
  /** How many CPUs the guest sees. */
  cpus: number;
  /** Unset for a cold boot. */
  image?: { folder: string; flags: string[]; loadBytes: number; lentBytes: number };
}

/** A detached launcher, until its guest runs. */
export class Launcher {
  readonly #line: Socket;
  readonly #ended: Promise<undefined>;

  private constructor(
    private readonly plan: Launch,
    private readonly pinnedCpus: string | undefined,
  ) {
    this.#line = startLauncher(plan, pinnedCpus).on("error", () => {});
    this.#ended = new Promise((resolve) => {
      for (const event of ["end", "close"]) this.#line.once(event, () => resolve(undefined));
    });
  }

  /** Starts one in a prepared run folder, and waits until it has made the link and the mounts. */
  static async prepare(plan: Launch, signal: AbortSignal): Promise<Launcher> {
    const pinnedCpus = await someCpus(plan.cpus);
    signal.throwIfAborted();
    const launcher = new Launcher(plan, pinnedCpus);
    milestone("The launcher is started");
    await launcher.#nextReport(signal);
    return launcher;
  }

  /** Has it start runsc, and waits until the guest runs. */
  async go(signal: AbortSignal): Promise<void> {
    try {
      signal.throwIfAborted();
      this.#line.write("go\n");
      await this.#nextReport(signal);
    } finally {
      this.close();
    }
    if (this.pinnedCpus) await unpin(this.plan.cgroup);
  }

  /** A launcher that has not been told to go ends at this. */
  close(): void {
    this.#line.destroy();
  }

  async #nextReport(signal: AbortSignal): Promise<void> {
    const report = await withDeadline(LAUNCH_TIMEOUT_MS, signal, (deadline) =>
      Promise.race([once(this.#line, "data", { signal: deadline }), this.#ended]).catch((error) => {
        this.close();
        deadline.throwIfAborted();
        // A launcher that ends without having read "go" resets the line.
        if (!hasErrno(error, "ECONNRESET", "EPIPE")) throw error;
      }),
    );
    if (report) return;
    this.close();
    throw new Error(`The sandbox did not start: ${await lastErrors(this.plan.dir)}`);
  }
}

function startLauncher({ dir, cgroup, image, deviceFd }: Launch, pinned: string | undefined) {
  const log = openSync(dir.file("launcher.log"), "w");
  const hostNetwork = openSync("/proc/self/ns/net", "r");
  // tini reaps the sandbox's processes at once, however slow the host's init is.
  const reaped = ["bundle/guest/bin/tini", "-s", "--", "sh", "-c", SCRIPT];
  try {
    const { pipes } = start("unshare", ["--net", "--mount", "--propagation=slave", ...reaped], {
      cwd: dir.path,
      isSessionLeader: true,
      descriptors: {
        0: NOTHING,
        1: log,
        2: log,
        3: PIPE,
        5: hostNetwork,
        [DEVICE_FD]: deviceFd,
        [HIGH_DESCRIPTOR]: NOTHING,
      },
      env: {
        PATH: SEARCH_PATH,
        CGROUP_FILES: cgroup.joinFiles().join(" "),
        PIN: pinned && `taskset --cpu-list ${pinned}`,
        RUNSC_FLAGS: runscFlags(dir).join(" "),
        RESTORE_FLAGS: image?.flags.join(" "),
        IMAGE: image?.folder,
      },
    });
    return required(pipes[0], "the launcher's line");
  } finally {
    closeSync(log);
    closeSync(hostNetwork);
  }
}

/** Waits for a launcher that an earlier node left behind, and says whether it got its guest running. */
export async function awaitEarlierLaunch(dir: RunDir, cgroup: Cgroup): Promise<boolean> {
  const hasRun = async () => (await readIfPresent(dir.file("running"))) !== undefined;
  await pollUntil("an earlier launch", LAUNCH_TIMEOUT_MS, async () => {
    const holder = await dir.pid("holder");
    return !holder || !(await cgroup.pids()).includes(holder) || hasRun();
  });
  if (!(await hasRun())) return false;
  await unpin(cgroup);
  return true;
}

/** Whether the memory image of the latest launch has not run. The launcher must be waiting, or gone. */
export async function isImageUnused(dir: RunDir): Promise<boolean> {
  return !!(await readIfPresent(dir.file("unused")));
}

/**
 * Ends all of a sandbox's processes. The reaper is left to end by itself, after the others, so that
 * they leave no zombies. It takes the mounts with it.
 */
export async function killAll(dir: RunDir, cgroup: Cgroup): Promise<void> {
  const [sandbox, holder, reaper] = await Promise.all([
    dir.pid("sandbox"),
    dir.pid("holder"),
    dir.pid("reaper"),
  ]);
  const members = await cgroup.pids();
  const killUntilGone = (spared: number | undefined, awaited: number | undefined) =>
    pollUntil("the sandbox's processes to end", KILL_TIMEOUT_MS, async () => {
      const pids = (await cgroup.pids()).filter((pid) => pid !== spared);
      pids.forEach(kill);
      // A process leaves its cgroup before it has let go of all that it held.
      return pids.length === 0 && !(awaited && (await isRunning(awaited)));
    });
  const hadHolder = members.includes(holder ?? 0);
  await killUntilGone(holder, members.includes(sandbox ?? 0) ? sandbox : undefined);
  await killUntilGone(undefined, hadHolder ? reaper : undefined);
}

async function lastErrors(dir: RunDir): Promise<string> {
  const logs = await Promise.all(
    ["launcher.log", "runsc.log"].map((name) => readIfPresent(dir.file(name))),
  );
  return logs.join("\n").trim().slice(-2000) || "its launcher was killed.";
}
