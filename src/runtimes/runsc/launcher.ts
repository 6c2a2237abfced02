import { spawn } from "node:child_process";
import { closeSync, openSync } from "node:fs";
import { createInterface } from "node:readline";
import { withDeadline } from "../../core/deadline.js";
import { milestone } from "../../core/milestones.js";
import type { Cgroup } from "../../host/cgroup.js";
import { readIfPresent } from "../../host/files.js";
import { isRunning, kill, pollUntil } from "../../host/processes.js";
import { SEARCH_PATH } from "../../host/programs.js";
import type { RunDir } from "../local/run-dir.js";
import { CONTAINER_ID, runscFlags } from "./config.js";
import { someCpus, unpin } from "./cpus.js";

const LAUNCH_TIMEOUT_MS = 10 * 60_000;
const KILL_TIMEOUT_MS = 60_000;

/**
 * The launcher runs in mount and network namespaces of its own, and stays to hold them. The kernel
 * therefore takes the mounts, the loop device and the link away when the sandbox's processes end.
 *
 * It talks to the node on descriptor 3 and stdin. If the node dies before "go", the guest never
 * runs. After "go" the launcher needs the node no more, so no crash of the node can fall between
 * the mark and the restore.
 */
const SCRIPT = `
set -e
for file in $CGROUP_FILES; do echo 0 >"$file"; done
echo $$ >holder.pid
echo $PPID >reaper.pid
echo joined >&3

exec 4</proc/self/ns/net
{ nsenter --net=/proc/self/fd/5 ip -batch host.ip && ip -batch guest.ip; } &
mount --no-mtab --all --fstab fstab
wait $!
exec 4<&- 5<&-
echo mounted >&3

# The guest can write to what runsc is given as output, so errors come by way of a log.
runsc() { $PIN bundle/runsc/runsc $RUNSC_FLAGS --log="$PWD/runsc.log" "$@" ${CONTAINER_ID} </dev/null >/dev/null 2>&1 3>&-; }
runsc create -pid-file sandbox.pid
PIN=
echo prepared >&3
read -r go
trap '' PIPE

if [ -z "$IMAGE" ]; then
  runsc start
else
  : >"$MARK"
  sync "$MARK" "$IMAGE" || { rm "$MARK"; exit 1; }
  echo marked >&3
  runsc restore -detach $RESTORE_FLAGS -image-path "$IMAGE" || {
    # runsc reports its own failures with 128. After a signal, the guest may have run.
    [ $? -gt 128 ] || rm "$MARK"
    exit 1
  }
fi
: >running
echo running >&3 || true
exec sleep infinity 3>&- </dev/null
`;

export interface Launch {
  dir: RunDir;
  cgroup: Cgroup;
  /** How many CPUs the guest sees. */
  cpus: number;
  /** Unset for a cold boot. */
  image?: { folder: string; mark: string; flags: string[] };
  /** Runs once the sandbox is ready to go, and before it does. */
  beforeGo(): Promise<void>;
}

/** Starts a detached launcher in a prepared run folder, and waits until its guest runs. */
export function launch(plan: Launch, signal: AbortSignal): Promise<void> {
  return withDeadline(LAUNCH_TIMEOUT_MS, signal, (patience) => follow(plan, patience));
}

async function follow({ dir, cgroup, cpus, image, beforeGo }: Launch, signal: AbortSignal) {
  const pinned = await someCpus(cpus);
  signal.throwIfAborted();
  const log = openSync(dir.file("launcher.log"), "w");
  const hostNetwork = openSync("/proc/self/ns/net", "r");
  // tini reaps the sandbox's processes at once, however slow the host's init is.
  const reaped = ["bundle/guest/bin/tini", "-s", "--", "sh", "-c", SCRIPT];
  const child = spawn("unshare", ["--net", "--mount", "--propagation=slave", ...reaped], {
    cwd: dir.path,
    detached: true,
    stdio: ["pipe", log, log, "pipe", "ignore", hostNetwork],
    env: {
      PATH: SEARCH_PATH,
      CGROUP_FILES: cgroup.joinFiles().join(" "),
      PIN: pinned && `taskset --cpu-list ${pinned}`,
      RUNSC_FLAGS: runscFlags(dir).join(" "),
      RESTORE_FLAGS: image?.flags.join(" "),
      IMAGE: image?.folder,
      MARK: image?.mark,
    },
  });
  milestone("The launcher is started");
  closeSync(log);
  closeSync(hostNetwork);
  child.unref();
  let failure = "";
  child.on("error", (error) => (failure = error.message));
  child.stdin?.on("error", () => {});

  const reports = child.stdio[3] as NodeJS.ReadableStream;
  try {
    for await (const report of createInterface({ input: reports, signal })) {
      if (report === "running") return;
      milestone(report);
      if (report !== "prepared") continue;
      await Promise.all([beforeGo(), pinned && unpin(cgroup)]);
      child.stdin?.write("go\n");
      milestone("go");
    }
  } finally {
    for (const pipe of child.stdio) pipe?.destroy();
  }
  signal.throwIfAborted();
  throw new Error(`The sandbox did not start: ${failure || (await complaints(dir))}`);
}

/** Waits for a launcher that an earlier node left behind, and says whether it got its guest running. */
export async function settleLaunch(dir: RunDir, cgroup: Cgroup): Promise<boolean> {
  const hasRun = async () => (await readIfPresent(dir.file("running"))) !== undefined;
  await pollUntil("an earlier launch", LAUNCH_TIMEOUT_MS, async () => {
    const holder = await dir.pid("holder");
    return !holder || !(await cgroup.pids()).includes(holder) || hasRun();
  });
  return hasRun();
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

async function complaints(dir: RunDir): Promise<string> {
  const logs = await Promise.all(
    ["launcher.log", "runsc.log"].map((name) => readIfPresent(dir.file(name))),
  );
  return logs.join("\n").trim().slice(-2000) || "its launcher was killed.";
}
