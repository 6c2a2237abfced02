import { closeSync, openSync, writeFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import pLimit from "p-limit";
import { allEnded } from "../../core/all-ended.js";
import { BaristaError, messageOf } from "../../core/errors.js";
import { milestone } from "../../core/milestones.js";
import type { Shortage } from "../../disks/control-files.js";
import { openDisk } from "../../disks/mounted-disk.js";
import { readIfPresent } from "../../host/files.js";
import { letGo, mountIn, prepareToMount } from "../../host/mounts.js";
import type { LocalBootInputs } from "../local/local-runtime.js";
import type { Paths } from "../local/paths.js";
import { SavedConnections } from "../local/saved-connections.js";
import type { Sandbox } from "../runtime.js";
import { type Traits, traitsOf } from "./bundle.js";
import { restoreFlags, startFlags } from "./config.js";
import { rootMounts } from "./disk.js";
import {
  awaitEarlierLaunch,
  type Image,
  isImageUnused,
  killAll,
  Launcher,
  type LauncherKind,
} from "./launcher.js";
import { hostLimits } from "./limits.js";
import { grant } from "./memory-loan.js";
import { SandboxMounts } from "./mounts/sandbox-mounts.js";
import { hostViewMounts, writeRunFiles } from "./run-files.js";
import { SpareLaunchers } from "./spare-launchers.js";

/** Makes, finds and ends the sandboxes of one node. */
export class RunscSandboxes {
  /** Each half of a launch has a queue, so that a crowd of them cannot starve each other into a timeout. */
  readonly #prepareSlot = pLimit(2 * availableParallelism());
  readonly #goSlot = pLimit(2 * availableParallelism());
  /** The launchers that wait for "go", by instance. */
  readonly #prepared = new Map<string, Launcher>();
  readonly connections: SavedConnections;
  readonly spares: SpareLaunchers;

  constructor(
    readonly paths: Paths,
    private readonly inputs: LocalBootInputs,
  ) {
    this.connections = new SavedConnections(paths, inputs.network);
    this.spares = new SpareLaunchers({
      paths,
      start(name, kind) {
        prepareToMount();
        return Launcher.start(name, paths.place(name), kind);
      },
      async remove(name) {
        const { dir, cgroup } = paths.place(name);
        await killAll(dir, cgroup);
        await paths.removePlace(name);
      },
    });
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
  prepare(sandbox: Sandbox, image: Image | undefined, signal: AbortSignal): Promise<void> {
    const { instanceId } = sandbox;
    return this.#prepareSlot(async () => {
      if (this.paths.hasPlace(instanceId)) await this.release(instanceId);
      await this.paths.disk(instanceId).grow(sandbox, this.inputs.room, signal);
      try {
        const traits = await traitsOf(this.inputs.bundles, sandbox.bundleRef);
        const kind = this.#kindFor(sandbox, traits, image !== undefined);
        const launcher = await this.spares.take(kind, instanceId);
        this.#prepared.set(instanceId, launcher);
        milestone("It has a launcher");
        await this.#furnish(launcher, sandbox, traits, image, signal);
        if (image) launcher.offer(image);
        milestone("Its link and its mounts are made");
      } catch (error) {
        await this.mountsOf(sandbox)?.abandon();
        await this.release(instanceId);
        throw error;
      }
    });
  }

  mountsOf(sandbox: Sandbox): SandboxMounts | undefined {
    return sandbox.mounts.length > 0
      ? new SandboxMounts(sandbox, this.paths, this.inputs)
      : undefined;
  }

  /** Has a launcher wait for memory like this sandbox's, which is being saved. */
  expectRestore(sandbox: Sandbox, traits: Traits): void {
    this.spares.want(this.#kindFor(sandbox, traits, true));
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
    this.spares.want(launcher.kind);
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

  #kindFor(sandbox: Sandbox, traits: Traits, restores: boolean): LauncherKind {
    const bundle = this.inputs.bundles.path(sandbox.bundleRef);
    const kind = { bundle, cpus: sandbox.resources.vcpu, flags: startFlags(traits) };
    return restores ? { ...kind, restoreFlags: restoreFlags(traits) } : kind;
  }

  /** Gives a launcher all that is the instance's own. The disk takes longest, so the rest is done meanwhile. */
  async #furnish(
    launcher: Launcher,
    sandbox: Sandbox,
    traits: Traits,
    image: Image | undefined,
    signal: AbortSignal,
  ): Promise<void> {
    const { instanceId } = sandbox;
    const { network, room } = this.inputs;
    const { dir, cgroup } = launcher.place;
    writeFileSync(dir.file("link"), network.linkName(sandbox.address));
    const disk = this.paths.servedDisk(instanceId);
    const device = disk.openDevice(room.reserve.claimedPath);
    const files = writeRunFiles(dir, sandbox, traits, this.inputs);
    const inNamespace = async (type: "net" | "mnt", work: (fd: number) => Promise<void>) => {
      const fd = openSync(`${await launcher.namespaces(signal)}/${type}`, "r");
      await work(fd)
        .catch(didNotStart)
        .finally(() => letGo(fd));
    };
    const mount = async () => {
      const deviceFd = await device;
      milestone("Its disk is served");
      const diskFd = await openDisk(deviceFd)
        .catch(diskIsUnreadable)
        .finally(() => closeSync(deviceFd));
      milestone("Its file system is read");
      const mounts = [...rootMounts(dir, instanceId, diskFd), ...hostViewMounts(dir, traits)];
      await files
        .then(() => inNamespace("mnt", (fd) => mountIn(fd, mounts)))
        .finally(() => letGo(diskFd));
      const own = this.mountsOf(sandbox);
      if (own) await inNamespace("mnt", (fd) => own.mount(fd, traits, image?.folder));
    };
    await allEnded([
      files,
      disk.unlessStuck(mount()),
      inNamespace("net", (fd) => network.connectNamespace(sandbox, fd)),
      network.guard(sandbox),
      cgroup.setLimits(hostLimits(sandbox, image && image.loadBytes + image.lentBytes)),
      grant(dir, image?.loadBytes ?? 0),
    ]);
  }
}

function didNotStart(cause: unknown): never {
  if (cause instanceof BaristaError) throw cause;
  throw new Error(`The sandbox did not start: ${messageOf(cause)}`, { cause });
}

function diskIsUnreadable(error: unknown): never {
  return didNotStart(`its disk cannot be mounted, and "dmesg" may say why (${messageOf(error)}).`);
}
