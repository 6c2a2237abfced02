import { existsSync, rmSync } from "node:fs";
import { writeFile } from "node:fs/promises";
import { withDeadline } from "../../core/deadline.js";
import { readIfPresent } from "../../host/files.js";
import { forgetConnections } from "../../network/connections.js";
import type { RuntimeStandby, Sandbox, Thawed } from "../runtime.js";
import type { Paths } from "./paths.js";
import type { RunDir } from "./run-dir.js";
import type { SavedConnections } from "./saved-connections.js";

/** The number is the format. It lists the sandbox's processes, and goes just before the thaw. */
const MARK_FILE = "standby-1";
const ANSWER_TIMEOUT_MS = 10_000;

/** Whether it is certain that the sandbox has not run since its pause. It may have died. */
export function isInStandby(dir: RunDir): boolean {
  return existsSync(dir.file(MARK_FILE));
}

/** Keeps frozen sandboxes that are processes of this host. */
export abstract class LocalStandby implements RuntimeStandby {
  constructor(
    protected readonly paths: Paths,
    protected readonly connections: SavedConnections,
  ) {}

  /** Throws unless the sandbox itself answers. */
  protected abstract checkAnswers(sandbox: Sandbox, signal: AbortSignal): Promise<void>;

  /** By its end, the guest has been or is being told of the connections that were cut. */
  protected abstract thaw(sandbox: Sandbox): Promise<Thawed>;

  async keep(sandbox: Sandbox, _folder: string): Promise<void> {
    const { instanceId, address } = sandbox;
    // A workload must not find its connections alive or dead by the luck of how it is woken.
    await this.connections.note(sandbox);
    await forgetConnections(address);
    if (!(await this.paths.isAlive(instanceId))) throw new Error("The frozen sandbox has ended.");
    const pids = await this.paths.cgroup(instanceId).pids();
    await writeFile(this.#markOf(instanceId), pids.join(" "));
  }

  /** A sandbox that has lost any one of its processes could end just after its thaw. */
  async isIntact({ instanceId }: Sandbox, _folder: string): Promise<boolean> {
    const [kept, pids, hasLostDisk] = await Promise.all([
      readIfPresent(this.#markOf(instanceId)),
      this.paths.cgroup(instanceId).pids(),
      this.paths.servedDisk(instanceId).isLost(),
    ]);
    const present = new Set(pids.map(String));
    return !!kept && !hasLostDisk && kept.split(" ").every((pid) => present.has(pid));
  }

  async wake(sandbox: Sandbox, folder: string, signal: AbortSignal): Promise<Thawed> {
    const [isIntact] = await Promise.all([
      this.isIntact(sandbox, folder),
      withDeadline(ANSWER_TIMEOUT_MS, signal, (deadline) => this.checkAnswers(sandbox, deadline)),
    ]);
    if (!isIntact) throw new Error("The frozen sandbox can no longer run.");
    rmSync(this.#markOf(sandbox.instanceId));
    return this.thaw(sandbox);
  }

  #markOf(instanceId: string): string {
    return this.paths.runDir(instanceId).file(MARK_FILE);
  }
}
