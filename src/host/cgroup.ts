import { existsSync } from "node:fs";
import { mkdir, readFile, rmdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { hasErrno } from "../core/errors.js";
import { namesIn, readIfPresent, unlessMissing } from "./files.js";
import { pollUntil } from "./processes.js";

const ROOT = "/sys/fs/cgroup";
const CONTROLLERS = ["memory", "cpu", "pids"] as const;
/** On v1, CPU time is counted by a controller of its own. */
const HIERARCHIES = [...CONTROLLERS, "cpuacct"];
const CPU_PERIOD_US = 100_000;
const SHRINK_TIMEOUT_MS = 60_000;
const isV2 = existsSync(join(ROOT, "cgroup.controllers"));

export interface Limits {
  memoryBytes: bigint;
  cpus: number;
  /** Host threads and processes together. */
  tasks: number;
}

/** A control group, two levels below the root, on cgroup v1 or v2. */
export class Cgroup {
  constructor(
    private readonly parent: string,
    private readonly name: string,
  ) {}

  /** The names of the groups under a parent, also of those that a crash left half made. */
  static async namesUnder(parent: string): Promise<string[]> {
    const listings = await Promise.all(new Cgroup(parent, "").#dirs().map(namesIn));
    return [...new Set(listings.flat())];
  }

  async create({ memoryBytes, cpus, tasks }: Limits): Promise<void> {
    await Promise.all(this.#dirs().map((dir) => mkdir(dir, { recursive: true })));
    if (isV2) for (const dir of [ROOT, join(ROOT, this.parent)]) await enableControllers(dir);
    const quotaUs = cpus * CPU_PERIOD_US;
    await Promise.all([
      this.#setMemory(memoryBytes),
      // The file of v2 is missing where the kernel has no swap.
      unlessMissing(this.#write(isV2 ? "memory.swap.max" : "memory.swappiness", 0)),
      this.#write("pids.max", tasks),
      shareOfHostTasks().then((share) => new Cgroup(this.parent, "").#write("pids.max", share)),
      isV2 ? this.#write("cpu.max", quotaUs) : this.#write("cpu.cfs_quota_us", quotaUs),
    ]);
  }

  /** Changes the limit. It waits for cached files to be written out and dropped, and kills nothing. */
  async limitMemory(bytes: bigint): Promise<void> {
    await pollUntil("the sandbox's memory to fit its limit", SHRINK_TIMEOUT_MS, async () => {
      if (isV2) {
        // A memory.max below what is in use would kill. This one only reclaims.
        await this.#write("memory.high", bytes);
        await this.#write("memory.high", "max");
        if ((await this.#read("memory.current")) > bytes) return false;
      }
      return this.#setMemory(bytes).then(
        () => true,
        (error) => (hasErrno(error, "EBUSY") ? false : Promise.reject(error)),
      );
    });
  }

  /**
   * The files to which a single-threaded process writes 0 in order to join. On v1, moving one thread
   * avoids a lock that costs tens of milliseconds when a whole process moves.
   */
  joinFiles(): string[] {
    return this.#dirs().map((dir) => join(dir, isV2 ? "cgroup.procs" : "tasks"));
  }

  async pids(): Promise<number[]> {
    const text = await readIfPresent(join(this.#dir("memory"), "cgroup.procs"));
    return text?.split("\n").filter(Boolean).map(Number) ?? [];
  }

  /** Memory leaves out the cached files that the kernel would drop first. A missing group uses nothing. */
  async usage(): Promise<{ memoryBytes: bigint; cpuSeconds: number }> {
    const [charged, cached, cpuSeconds] = await Promise.all([
      this.#read(isV2 ? "memory.current" : "memory.usage_in_bytes"),
      this.#read("memory.stat", "inactive_file"),
      isV2
        ? this.#read("cpu.stat", "usage_usec").then((us) => us / 1e6)
        : this.#read("cpuacct.usage").then((ns) => ns / 1e9),
    ]);
    return { memoryBytes: BigInt(Math.max(0, charged - cached)), cpuSeconds };
  }

  /** How often the limits have struck since the group was made. */
  async breaches(): Promise<{ oomKills: number; refusedTasks: number }> {
    const [oomKills, refusedTasks] = await Promise.all([
      this.#read(isV2 ? "memory.events" : "memory.oom_control", "oom_kill"),
      this.#read("pids.events", "max"),
    ]);
    return { oomKills, refusedTasks };
  }

  /** Fails with EBUSY until the last of its processes has gone. */
  async remove(): Promise<void> {
    await Promise.all(this.#dirs().map((dir) => unlessMissing(rmdir(dir))));
  }

  async #setMemory(bytes: bigint): Promise<void> {
    if (isV2) return this.#write("memory.max", bytes);
    // The limit with swap may never be the lower one. It is missing where swap is not counted.
    await unlessMissing(this.#write("memory.memsw.limit_in_bytes", -1));
    await this.#write("memory.limit_in_bytes", bytes);
    await unlessMissing(this.#write("memory.memsw.limit_in_bytes", bytes));
  }

  /** The number in a file, or on its line that has this key. */
  async #read(file: string, key = ""): Promise<number> {
    const text = (await readIfPresent(this.#file(file))) ?? "";
    return Number(new RegExp(`^${key} ?(\\d+)$`, "m").exec(text)?.[1] ?? 0);
  }

  #write(file: string, value: number | bigint | "max"): Promise<void> {
    return writeFile(this.#file(file), String(value), { flag: "r+" });
  }

  #file(name: string): string {
    return join(this.#dir(name.split(".")[0] ?? ""), name);
  }

  #dirs(): string[] {
    return [...new Set(HIERARCHIES.map((controller) => this.#dir(controller)))];
  }

  #dir(controller: string): string {
    return join(ROOT, isV2 ? "" : controller, this.parent, this.name);
  }
}

/** Lets a v2 group's children be limited. Only the host's true root may also hold processes. */
async function enableControllers(dir: string): Promise<void> {
  const enable = CONTROLLERS.map((controller) => `+${controller}`).join(" ");
  await writeFile(join(dir, "cgroup.subtree_control"), enable).catch((error) => {
    if (!hasErrno(error, "EBUSY")) throw error;
    throw new Error(
      `The cgroup ${dir} holds processes, so no limits can be set below it. In a container, move them into a child group first, or share the host's cgroup namespace.`,
    );
  });
}

/** What all groups under a parent may have together, so that the host can always fork. */
async function shareOfHostTasks(): Promise<number> {
  const limits = await Promise.all(
    ["pid_max", "threads-max"].map((name) => readFile(`/proc/sys/kernel/${name}`, "utf8")),
  );
  return Math.floor(0.75 * Math.min(...limits.map(Number)));
}
