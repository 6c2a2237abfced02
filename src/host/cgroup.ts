import { existsSync } from "node:fs";
import { mkdir, rmdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { namesIn, readIfPresent, unlessMissing } from "./files.js";

const ROOT = "/sys/fs/cgroup";
const CONTROLLERS = ["memory", "cpu", "pids"] as const;
/** On v1, CPU time is counted by a controller of its own. */
const HIERARCHIES = [...CONTROLLERS, "cpuacct"];
const CPU_PERIOD_US = 100_000;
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
    if (isV2) {
      const enable = CONTROLLERS.map((controller) => `+${controller}`).join(" ");
      await writeFile(join(ROOT, "cgroup.subtree_control"), enable);
      await writeFile(join(ROOT, this.parent, "cgroup.subtree_control"), enable);
    }
    const quotaUs = cpus * CPU_PERIOD_US;
    await Promise.all([
      this.limitMemory(memoryBytes),
      this.#write("pids.max", tasks),
      isV2 ? this.#write("cpu.max", quotaUs) : this.#write("cpu.cfs_quota_us", quotaUs),
    ]);
  }

  limitMemory(bytes: bigint): Promise<void> {
    return this.#write(isV2 ? "memory.max" : "memory.limit_in_bytes", bytes);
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

  /** Fails with EBUSY until the last of its processes has gone. */
  async remove(): Promise<void> {
    await Promise.all(this.#dirs().map((dir) => unlessMissing(rmdir(dir))));
  }

  /** The number in a file, or on its line that has this key. */
  async #read(file: string, key = ""): Promise<number> {
    const text = (await readIfPresent(this.#file(file))) ?? "";
    return Number(new RegExp(`^${key} ?(\\d+)$`, "m").exec(text)?.[1] ?? 0);
  }

  #write(file: string, value: number | bigint): Promise<void> {
    return writeFile(this.#file(file), String(value));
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
