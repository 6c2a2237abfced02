import { existsSync } from "node:fs";
import { mkdir, readFile, rmdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { hasErrno } from "../core/errors.js";
import { namesIn, readIfPresent, unlessMissing } from "./files.js";
import { pollUntil } from "./processes.js";

const ROOT = "/sys/fs/cgroup";
export const CONTROLLERS = ["memory", "cpu", "pids"] as const;
/** On v1, CPU time is counted by a controller of its own. */
const HIERARCHIES = [...CONTROLLERS, "cpuacct"];
const CPU_PERIOD_US = 100_000;
const SHRINK_TIMEOUT_MS = 60_000;
const isV2 = existsSync(join(ROOT, "cgroup.controllers"));

export interface Limits {
  memoryBytes: bigint;
  /** Whether a process that needs more memory waits for it. Otherwise one is killed. */
  waitsForMemory?: boolean;
  cpus: number;
  /** Host threads and processes together. */
  tasks: number;
}

type MemoryLimit = Pick<Limits, "memoryBytes" | "waitsForMemory">;

/** A control group, two levels below the root, on cgroup v1 or v2. */
export class Cgroup {
  constructor(
    private readonly parent: string,
    private readonly name: string,
  ) {}

  /** The names of the groups under a parent, also of those that a crash left half made. */
  static async namesUnder(parent: string): Promise<string[]> {
    const listings = await Promise.all(new Cgroup(parent, "").dirs().map(namesIn));
    return [...new Set(listings.flat())];
  }

  async create(limits: Limits): Promise<void> {
    await this.make();
    await this.setLimits(limits);
  }

  /** Makes the group, with no limits but the one that all groups under its parent share. */
  async make(): Promise<void> {
    await Promise.all(this.dirs().map((dir) => mkdir(dir, { recursive: true })));
    if (isV2) for (const dir of [ROOT, join(ROOT, this.parent)]) await enableControllers(dir);
    await Promise.all([
      // The file of v2 is missing where the kernel has no swap.
      unlessMissing(this.#write(isV2 ? "memory.swap.max" : "memory.swappiness", 0)),
      shareOfHostTasks().then((share) => new Cgroup(this.parent, "").#write("pids.max", share)),
    ]);
  }

  /** For a group that holds less than these allow. */
  async setLimits(limits: Limits): Promise<void> {
    const quotaUs = limits.cpus * CPU_PERIOD_US;
    await Promise.all([
      this.#setMemory(limits),
      this.#write("pids.max", limits.tasks),
      isV2 ? this.#write("cpu.max", quotaUs) : this.#write("cpu.cfs_quota_us", quotaUs),
    ]);
  }

  /** Changes the limit. It waits for cached files to be written out and dropped, and kills nothing. */
  async limitMemory(limit: MemoryLimit): Promise<void> {
    const what = "the sandbox's memory to fit its limit";
    await pollUntil(what, SHRINK_TIMEOUT_MS, () => this.tryToLimitMemory(limit));
  }

  /** Changes the limit if what is in use can be made to fit now. */
  async tryToLimitMemory(limit: MemoryLimit): Promise<boolean> {
    if (isV2) {
      // A memory.max below what is in use would kill. This one only reclaims.
      const before = await readFile(this.file("memory.high"), "utf8");
      await this.#write("memory.high", limit.memoryBytes);
      if ((await this.#read("memory.current")) > limit.memoryBytes) {
        await writeFile(this.file("memory.high"), before);
        return false;
      }
    }
    return this.#setMemory(limit).then(
      () => true,
      (error) => (hasErrno(error, "EBUSY") ? false : Promise.reject(error)),
    );
  }

  /** For a group that waits for memory: its limit, and how much it holds that cannot be reclaimed. */
  async memory(): Promise<{ limitBytes: number; heldBytes: number; doubtfulBytes: number }> {
    const [limitBytes, charged, stat] = await Promise.all([
      this.#read(isV2 ? "memory.high" : "memory.limit_in_bytes"),
      this.#read(isV2 ? "memory.current" : "memory.usage_in_bytes"),
      readIfPresent(this.file("memory.stat")),
    ]);
    const droppable = ["active_file", "inactive_file", "slab_reclaimable"];
    // v1 does not tell the kernel's caches from the rest of its memory.
    const doubtfulBytes = isV2 ? 0 : await this.#read("memory.kmem.usage_in_bytes");
    const heldBytes = droppable.reduce(
      (left, key) => left - numberIn(stat, key),
      charged - doubtfulBytes,
    );
    return { limitBytes, heldBytes, doubtfulBytes };
  }

  /** Whether a process waits at the limit now. v2 does not say. */
  async isWaitingForMemory(): Promise<boolean> {
    return (await this.#read("memory.oom_control", "under_oom")) > 0;
  }

  /**
   * The files to which a single-threaded process writes 0 in order to join. On v1, moving one thread
   * avoids a lock that costs tens of milliseconds when a whole process moves.
   */
  joinFiles(): string[] {
    return this.dirs().map((dir) => join(dir, isV2 ? "cgroup.procs" : "tasks"));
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

  /** How often the limits have been hit since the group was made. */
  async breaches(): Promise<{ oomKills: number; refusedTasks: number }> {
    const [oomKills, refusedTasks] = await Promise.all([
      this.#read(isV2 ? "memory.events" : "memory.oom_control", "oom_kill"),
      this.#read("pids.events", "max"),
    ]);
    return { oomKills, refusedTasks };
  }

  /** Fails with EBUSY until the last of its processes has gone. */
  async remove(): Promise<void> {
    await Promise.all(this.dirs().map((dir) => unlessMissing(rmdir(dir))));
  }

  async #setMemory({ memoryBytes: bytes, waitsForMemory }: MemoryLimit): Promise<void> {
    if (isV2) {
      // Past memory.high a process is slowed almost to a halt, so it takes long to reach memory.max.
      await this.#write("memory.max", waitsForMemory ? 2n * bytes : bytes);
      return this.#write("memory.high", waitsForMemory ? bytes : "max");
    }
    if (waitsForMemory) await this.#write("memory.oom_control", 1);
    // The limit with swap may never be the lower one. It is missing where swap is not counted.
    await unlessMissing(this.#write("memory.memsw.limit_in_bytes", -1));
    await this.#write("memory.limit_in_bytes", bytes);
    await unlessMissing(this.#write("memory.memsw.limit_in_bytes", bytes));
  }

  /** The number in a file, or on its line that has this key. */
  async #read(file: string, key = ""): Promise<number> {
    return numberIn(await readIfPresent(this.file(file)), key);
  }

  #write(file: string, value: number | bigint | "max"): Promise<void> {
    return writeFile(this.file(file), String(value), { flag: "r+" });
  }

  file(name: string): string {
    return join(this.#dir(name.split(".")[0] ?? ""), name);
  }

  /** Its folder in each hierarchy. */
  dirs(): string[] {
    return [...new Set(HIERARCHIES.map((controller) => this.#dir(controller)))];
  }

  #dir(controller: string): string {
    return join(ROOT, isV2 ? "" : controller, this.parent, this.name);
  }
}

function numberIn(text: string | undefined, key: string): number {
  return Number(new RegExp(`^${key} ?(\\d+)$`, "m").exec(text ?? "")?.[1] ?? 0);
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
