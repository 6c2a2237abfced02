import { closeSync, existsSync } from "node:fs";
import { mkdir } from "node:fs/promises";
import { availableParallelism } from "node:os";
import pLimit from "p-limit";
import { allEnded } from "../../core/all-ended.js";
import { milestone } from "../../core/milestones.js";
import type { Shortage } from "../../disks/control-files.js";
import { readIfPresent } from "../../host/files.js";
import type { LocalBootInputs } from "../local/local-runtime.js";
import type { Paths } from "../local/paths.js";
import { SavedConnections } from "../local/saved-connections.js";
import type { Sandbox } from "../runtime.js";
import { awaitEarlierLaunch, isImageUnused, killAll, type Launch, Launcher } from "./launcher.js";
import { hostLimits } from "./limits.js";
import { grant } from "./memory-loan.js";
import { writeRunFiles } from "./run-files.js";

/** Makes, finds and ends the sandboxes of one node. */
export class RunscSandboxes {
  /** Each half of a launch has a queue, so that a crowd of them cannot starve each other into a timeout. */
  readonly #prepareSlot = pLimit(2 * availableParallelism());
  readonly #goSlot = pLimit(2 * availableParallelism());
  /** The launchers that wait for "go", by instance. */
  readonly #prepared = new Map<string, Launcher>();
  readonly connections: SavedConnections;

  constructor(
    readonly paths: Paths,
    private readonly inputs: LocalBootInputs,
  ) {
    this.connections = new SavedConnections(paths, inputs.network);
  }

  /** Whether an earlier launch has left a sandbox running. It waits for one that is under way. */
  async isRunning(instanceId: string): Promise<boolean> {
    if (this.#prepared.has(instanceId)) return false;
    const { paths } = this;
    const hasRun = await awaitEarlierLaunch(paths.runDir(instanceId), paths.cgroup(instanceId));
    return hasRun && paths.isAlive(instanceId);
  }

  async neverRan(instanceId: string): Promise<boolean> {
    return !(await this.isRunning(instanceId)) && isImageUnused(this.paths.runDir(instanceId));
  }

  /** Makes a new sandbox in place of any that the instance has. A failure leaves none. */
  prepare(sandbox: Sandbox, image: Launch["image"], signal: AbortSignal): Promise<void> {
    const { instanceId } = sandbox;
    const dir = this.paths.runDir(instanceId);
    return this.#prepareSlot(async () => {
      if (existsSync(dir.path)) await this.release(instanceId);
      try {
        await mkdir(dir.path, { recursive: true, mode: 0o700 });
        const { claimedPath } = this.inputs.room.reserve;
        const device = this.paths.servedDisk(instanceId).openDevice(claimedPath);
        await this.#startLauncher(sandbox, image, device, signal).finally(() =>
          device.then(closeSync, () => {}),
        );
      } catch (error) {
        await this.release(instanceId);
        throw error;
      }
    });
  }

  /** A failure ends the processes, and leaves the run folder for `neverRan` to read. */
  async go(instanceId: string, signal: AbortSignal): Promise<void> {
    const launcher = this.#prepared.get(instanceId);
    this.#prepared.delete(instanceId);
    if (!launcher) {
      if (await this.isRunning(instanceId)) return;
      throw new Error("The sandbox is gone.");
    }
    await this.#goSlot(() => launcher.go(signal)).catch(async (error) => {
      await this.#kill(instanceId, "take");
      throw error;
    });
  }

  /** Unless the disk is about to be deleted, its cache is written out, with any room that there is. */
  async release(instanceId: string, shortage: Shortage = "take"): Promise<void> {
    this.#prepared.get(instanceId)?.close();
    this.#prepared.delete(instanceId);
    const link = await readIfPresent(this.paths.runDir(instanceId).file("link"));
    await Promise.all([
      this.#kill(instanceId, shortage),
      link && this.inputs.network.removeLink(link),
    ]);
    await this.paths.cleanUp(instanceId);
  }

  async #kill(instanceId: string, shortage: Shortage): Promise<void> {
    await this.paths.servedDisk(instanceId).onShortage(shortage);
    await killAll(this.paths.runDir(instanceId), this.paths.cgroup(instanceId));
  }

  async #startLauncher(
    sandbox: Sandbox,
    image: Launch["image"],
    device: Promise<number>,
    signal: AbortSignal,
  ): Promise<void> {
    const { instanceId, address, resources } = sandbox;
    const { network } = this.inputs;
    const dir = this.paths.runDir(instanceId);
    const cgroup = this.paths.cgroup(instanceId);
    await allEnded([
      device,
      writeRunFiles(sandbox, this.paths, this.inputs),
      cgroup.create(hostLimits(sandbox, image && image.loadBytes + image.lentBytes)),
      grant(dir, image?.loadBytes ?? 0),
    ]);
    milestone("Its folder and its cgroup are made");
    // The firewall is checked while the launcher prepares.
    const guarded = network.guard(sandbox);
    guarded.catch(() => {});
    const plan = { dir, cgroup, image, deviceFd: await device, cpus: resources.vcpu };
    this.#prepared.set(instanceId, await Launcher.prepare(plan, signal));
    await guarded;
    await network.finishLink(address);
    milestone("It makes the namespaces, the link and the mounts");
  }
}
