import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { closeSync, openSync } from "node:fs";
import { mkdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { namesIn, readIfPresent, remove } from "../../../src/host/files.js";
import { kill, pollUntil } from "../../../src/host/processes.js";
import { run, SEARCH_PATH } from "../../../src/host/programs.js";
import type { RunscBinary } from "../../../src/runtimes/runsc/binary.js";
import { Guards, needsGuards } from "../../../src/runtimes/runsc/legacy/guards.js";
import { repairImage } from "../../../src/runtimes/runsc/legacy/repair.js";
import type { Port } from "./network.js";
import { familyOf } from "./processes.js";

export const CONSOLE_FILE = "console.log";

const CONTAINER = "vm";
const RUNSC_FAILURE = 128;
const LAUNCH_TIMEOUT_MS = 120_000;
/** A save drops the packets under way, and TCP sends them again only after a second. */
const SAVE_RETRY_WAITS_MS = [10, 30, 100, 300, 1100, 50, 200, 1100];

/**
 * runsc becomes process 1 of new namespaces. However it ends, even with the test's own process, the
 * kernel then takes away the other processes, the mounts, the loop device and the link.
 */
const LAUNCHER = [
  ..."--pdeathsig=KILL unshare --net --mount --propagation=slave".split(" "),
  ..."--pid --kill-child --mount-proc sh -ec".split(" "),
  `exec 2>&1
  trap 'exit ${RUNSC_FAILURE}' EXIT
  nsenter --net=/proc/self/fd/3 ip -batch host.ip 4</proc/self/ns/net
  ip -batch guest.ip
  mount --no-mtab --all --fstab fstab
  exec "$@" 3<&-`,
  "sh",
];

export interface Plan {
  binary: RunscBinary;
  dir: string;
  config: object;
  /** Lines of an fstab that make `rootfs` in the folder. */
  mounts: string[];
  memoryBytes: number;
  port: Port;
  /** The folder of a memory image. Without one the guest boots. */
  memory?: string;
}

/** One life of a VM under gVisor, from a boot or a restore until its processes end. */
export class Sandbox {
  /** Gives the entrypoint's exit code, or null if the sandbox ended before it. */
  readonly ended: Promise<number | null>;
  readonly #launcher: ChildProcess;
  #wasKilled = false;
  /** What the launcher itself has printed. If anything, its exit code is not the guest's. */
  #complaint = "";

  private constructor(private readonly plan: Plan) {
    const { dir, memory } = plan;
    const output = openSync(join(dir, CONSOLE_FILE), "a");
    const hostNetwork = openSync("/proc/self/ns/net", "r");
    const command = this.#runsc(memory ? ["restore", "-image-path", memory] : ["run"]);
    this.#launcher = spawn("setpriv", [...LAUNCHER, ...command, CONTAINER], {
      cwd: dir,
      env: { PATH: SEARCH_PATH },
      stdio: ["ignore", output, "pipe", hostNetwork],
    });
    closeSync(output);
    closeSync(hostNetwork);
    this.#launcher.stderr?.on("data", (text) => (this.#complaint += text));
    this.ended = once(this.#launcher, "close").then(([code]) =>
      code === RUNSC_FAILURE || this.#wasKilled || this.#complaint ? null : code,
    );
  }

  static async launch(plan: Plan): Promise<Sandbox> {
    await writeFiles(plan);
    const sandbox = new Sandbox(plan);
    try {
      await sandbox.#untilStarted();
      return sandbox;
    } catch (error) {
      await sandbox.kill();
      throw error;
    }
  }

  get isAlive(): boolean {
    return this.#launcher.exitCode === null && this.#launcher.signalCode === null;
  }

  pids(): number[] {
    return this.isAlive && this.#launcher.pid ? familyOf(this.#launcher.pid) : [];
  }

  async kill(): Promise<void> {
    const [launcher, first] = this.pids();
    // The launcher outlives its child, and so ends only when the whole namespace is empty.
    const victim = first ?? launcher;
    if (victim) {
      this.#wasKilled = true;
      kill(victim);
    }
    await this.ended;
  }

  /** Sends the entrypoint SIGTERM, and cuts the power when the grace is over. */
  async shutDown(graceMs: number): Promise<void> {
    // The guest may end first, and take the command with it.
    const asked = this.#control("kill", CONTAINER, "TERM").catch(() => {});
    await Promise.race([this.ended, setTimeout(graceMs, undefined, { ref: false })]);
    await Promise.all([this.kill(), asked]);
  }

  /** Saves the memory and ends the sandbox. After a failure the guest runs on. */
  async saveAndEnd(folder: string): Promise<void> {
    for (const waitMs of [...SAVE_RETRY_WAITS_MS, undefined]) {
      // Frozen first, the guest cannot change its disk between the save and the kill.
      await this.#control("pause", CONTAINER);
      try {
        await this.#save(folder);
        return await this.kill();
      } catch (error) {
        await remove(folder);
        await this.#control("resume", CONTAINER).catch(() => {});
        if (waitMs === undefined || !this.isAlive) throw error;
        await setTimeout(waitMs);
      }
    }
  }

  async #save(folder: string): Promise<void> {
    await mkdir(folder);
    const flags = ["-leave-running", "-compression=none", "-exclude-committed-zero-pages"];
    await this.#control("checkpoint", ...flags, "-image-path", folder, CONTAINER);
    if (!needsGuards(this.plan.binary.release)) return;
    if (repairImage(join(folder, "checkpoint.img")) !== "restorable") {
      throw new Error("A connection was being made at every try to save the guest.");
    }
  }

  async #untilStarted(): Promise<void> {
    const { dir } = this.plan;
    let hasStarted = false;
    // Reading runsc's record is far cheaper than asking it.
    await pollUntil("the sandbox to start", LAUNCH_TIMEOUT_MS, async () => {
      const name = (await namesIn(join(dir, "state"))).find((file) => file.endsWith(".state"));
      const record = name && (await readIfPresent(join(dir, "state", name)));
      hasStarted = record?.includes('"status":"running"') ?? false;
      return hasStarted || !this.isAlive;
    });
    if (hasStarted || (await this.ended) !== null) return;
    const output = await readIfPresent(join(dir, CONSOLE_FILE));
    throw new Error(`The sandbox did not start: ${this.#complaint}${output?.slice(-2000)}`);
  }

  #control(...command: string[]): Promise<string> {
    const namespaces = `/proc/${this.#launcher.pid}/ns`;
    const inside = [`--pid=${namespaces}/pid_for_children`, `--mount=${namespaces}/mnt`];
    return run("nsenter", [...inside, ...this.#runsc(command)]);
  }

  #runsc(command: string[]): string[] {
    const { binary, dir } = this.plan;
    const flags = ["--overlay2=none", "--net-disconnect-ok", "--ignore-cgroups"];
    // Nothing else changes a volume, so gVisor may cache its files.
    return [
      binary.path,
      `--root=${dir}/state`,
      ...flags,
      "--file-access-mounts=exclusive",
      ...command,
    ];
  }
}

async function writeFiles({ binary, dir, config, mounts, memoryBytes, port }: Plan): Promise<void> {
  const { source, target, type } = Guards.mount;
  const fstab = [
    ...mounts,
    // runsc tells the guest the total that it reads here.
    `${dir}/meminfo /proc/meminfo none bind 0 0`,
    ...(needsGuards(binary.release) ? [`${source} ${target} ${type} ro 0 0`] : []),
  ];
  const files = {
    "config.json": JSON.stringify(config),
    fstab: `${fstab.join("\n")}\n`,
    meminfo: `MemTotal: ${memoryBytes / 1024} kB\n`,
    "host.ip": port.host,
    "guest.ip": port.guest,
  };
  await Promise.all([
    remove(join(dir, "state")),
    ...["disk", "rootfs"].map((name) => mkdir(join(dir, name), { recursive: true })),
    ...Object.entries(files).map(([name, text]) => writeFile(join(dir, name), text)),
  ]);
}
