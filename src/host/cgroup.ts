import { existsSync } from "node:fs";
import { mkdir, rmdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { readIfPresent, unlessMissing } from "./files.js";

const ROOT = "/sys/fs/cgroup";
const CONTROLLERS = ["memory", "cpu", "pids"] as const;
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

  /** Fails with EBUSY until the last of its processes has gone. */
  async remove(): Promise<void> {
    await Promise.all(this.#dirs().map((dir) => unlessMissing(rmdir(dir))));
  }

  #write(file: string, value: number | bigint): Promise<void> {
    return writeFile(join(this.#dir(file.split(".")[0] ?? ""), file), String(value));
  }

  #dirs(): string[] {
    return [...new Set(CONTROLLERS.map((controller) => this.#dir(controller)))];
  }

  #dir(controller: string): string {
    return join(ROOT, isV2 ? "" : controller, this.parent, this.name);
  }
}
