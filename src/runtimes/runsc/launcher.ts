import { closeSync, openSync, renameSync, symlinkSync, writeFileSync } from "node:fs";
import type { Socket } from "node:net";
import { resolve } from "node:path";
import { withDeadline } from "../../core/deadline.js";
import { required } from "../../core/required.js";
import { SERVERS_CGROUP } from "../../disks/server-process.js";
import type { Cgroup } from "../../host/cgroup.js";
import { NOTHING, PIPE } from "../../host/child.js";
import { readIfPresent } from "../../host/files.js";
import { libc } from "../../host/libc.js";
import { isRunning, kill, pollUntil } from "../../host/processes.js";
import { SEARCH_PATH, start } from "../../host/programs.js";
import type { Place } from "../local/paths.js";
import type { RunDir } from "../local/run-dir.js";
import { CONTAINER_ID, runscFlags, TMPFS_FILE } from "./config.js";
import { someCpus, unpin } from "./cpus.js";
import { PANIC_LOG } from "./crash.js";
import { LAUNCHER_SCRIPT } from "./launcher-script.js";
import { CONFIG_DRAFT, makeRunFolder } from "./run-files.js";

const LAUNCH_TIMEOUT_MS = 10 * 60_000;
const KILL_TIMEOUT_MS = 60_000;
/**
 * Each time that a threaded program outgrows its table of descriptors, the kernel stalls it for
 * several ticks. With a descriptor this high, each of runsc's processes is born with a large table.
 */
const HIGH_DESCRIPTOR = 1000;

/** In the run folder, a link of this name leads to the saved memory. */
const IMAGE_LINK = "memory";

/** All that a launcher must know when it is started. It fits every sandbox that agrees in these. */
export interface LauncherKind {
  /** The bundle's folder. */
  bundle: string;
  /** How many CPUs the guest sees. */
  cpus: number;
  /** runsc's own flags, which come before its command. */
  flags: string[];
  /** The flags of `runsc restore`. Unset for a cold boot. */
  restoreFlags?: string[];
}

/** Saved memory, and how it is to be loaded. */
export interface Image {
  folder: string;
  loadBytes: number;
  lentBytes: number;
}

/** A detached launcher (launcher-script.ts), until its guest runs. */
export class Launcher {
  /** Settles once the launcher has ended, or has been let go. */
  readonly ended: Promise<undefined>;
  readonly #line: Socket;
  /** Its first report is its process id. */
  readonly #holder: Promise<string>;

  private constructor(
    readonly name: string,
    readonly place: Place,
    readonly kind: LauncherKind,
    private readonly pinnedCpus: string | undefined,
  ) {
    this.#line = startLauncher(place, kind, pinnedCpus).unref();
    this.ended = new Promise((resolve) => {
      for (const event of ["end", "close"]) this.#line.once(event, () => resolve(undefined));
    });
    this.#holder = this.#nextReport();
  }

  /** Makes the place, and starts a launcher there. */
  static async start(name: string, place: Place, kind: LauncherKind): Promise<Launcher> {
    makeRunFolder(place, kind.bundle);
    libc().mkfifo(place.dir.file("runsc.log"), 0o600);
    await place.cgroup.make();
    return new Launcher(name, place, kind, someCpus(kind.cpus));
  }

  /** Waits until the launcher has its namespaces, and gives the folder from which they can be opened. */
  async namespaces(signal: AbortSignal): Promise<string> {
    return `/proc/${await this.#await(signal, this.#holder)}/ns`;
  }

  /** Names the memory that `go` is to run. */
  offer({ folder }: Image): void {
    const { dir } = this.place;
    symlinkSync(resolve(folder), dir.file(IMAGE_LINK));
    writeFileSync(dir.file("unused"), IMAGE_LINK);
  }

  /** Lets runsc go on, and waits until the guest runs. */
  async go(signal: AbortSignal): Promise<void> {
    const { dir, cgroup } = this.place;
    try {
      signal.throwIfAborted();
      renameSync(dir.file(CONFIG_DRAFT), dir.file("config.json"));
      this.#line.write("go\n");
      await this.#await(signal, this.#nextReport());
    } finally {
      this.close();
    }
    if (this.pinnedCpus) await unpin(cgroup);
  }

  /** A launcher that has not been told to go ends at this. */
  close(): void {
    this.#line.destroy();
  }

  #nextReport(): Promise<string> {
    return new Promise((resolve) => this.#line.once("data", (data) => resolve(`${data}`.trim())));
  }

  /** Throws if the launcher has ended, even after the report. */
  async #await(signal: AbortSignal, report: Promise<string>): Promise<string> {
    this.#line.ref();
    const reported = await withDeadline(LAUNCH_TIMEOUT_MS, signal, async (deadline) => {
      deadline.throwIfAborted();
      const close = () => this.close();
      deadline.addEventListener("abort", close);
      const first = await Promise.race([this.ended, report]);
      deadline.removeEventListener("abort", close);
      deadline.throwIfAborted();
      return first;
    });
    if (reported) return reported;
    throw new Error(`The sandbox did not start: ${await lastErrors(this.place.dir)}`);
  }
}

function startLauncher({ dir, cgroup }: Place, kind: LauncherKind, pinned: string | undefined) {
  const { flags, restoreFlags } = kind;
  const runsc = [
    ...(pinned ? ["taskset", "--cpu-list", pinned] : []),
    ...["bundle/runsc/runsc", ...runscFlags(dir), ...flags, `--log=${dir.file("runsc.log")}`],
    `--panic-log=${dir.file(PANIC_LOG)}`,
    ...(restoreFlags ? ["restore", ...restoreFlags, "-image-path", dir.file(IMAGE_LINK)] : ["run"]),
    ...["-detach", "-pid-file", "sandbox.pid", CONTAINER_ID],
  ];
  // tini reaps the sandbox's processes at once, however slow the host's init is.
  const reaped = ["bundle/guest/bin/tini", "-s", "--", "sh", "-c", LAUNCHER_SCRIPT, "launcher"];
  const args = ["--net", "--mount", "--propagation=slave", ...reaped, ...runsc];
  const log = openSync(dir.file("launcher.log"), "w");
  try {
    const { pipes } = start("unshare", args, {
      cwd: dir.path,
      isSessionLeader: true,
      descriptors: { 0: NOTHING, 1: log, 2: log, 3: PIPE, [HIGH_DESCRIPTOR]: NOTHING },
      env: {
        PATH: SEARCH_PATH,
        FOLDER: dir.path,
        CGROUP_FOLDERS: cgroup.dirs().join(" "),
        CGROUP_FILES: cgroup.joinFiles().join(" "),
        OTHER_CGROUP_FILES: SERVERS_CGROUP.joinFiles().join(" "),
        TMPFS_FILE: `disk/${TMPFS_FILE}`,
        IMAGE: restoreFlags && IMAGE_LINK,
      },
    });
    return required(pipes[0], "the launcher's line");
  } finally {
    closeSync(log);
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
  const log = await readIfPresent(dir.file("launcher.log"));
  return log?.trim().slice(-2000) || "its launcher was killed.";
}
