import { closeSync, existsSync, openSync } from "node:fs";
import { stat, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { messageOf } from "../../core/errors.js";
import { milestone } from "../../core/milestones.js";
import type { Limits } from "../../host/cgroup.js";
import { openTap } from "../../host/descriptors.js";
import { readIfPresent, remove } from "../../host/files.js";
import { HOST_MAC } from "../../network/network.js";
import { vmMemoryMib } from "../limits.js";
import type { LocalBootInputs } from "../local/local-runtime.js";
import type { Paths } from "../local/paths.js";
import { SavedConnections } from "../local/saved-connections.js";
import type { Sandbox } from "../runtime.js";
import { acceleratorOf } from "./bundle.js";
import {
  bareMachine,
  CODE_CACHE_MIB,
  coldStart,
  instanceDevices,
  WARM_START,
} from "./command-line.js";
import { BASE_FILE, offerBase, withdrawBase } from "./copy-on-write.js";
import { DEVICES_FILE, loadDevices } from "./devices.js";
import { writeInitramfs } from "./initramfs.js";
import { Jail, killAll, monitorPath, userFor } from "./jail.js";
import { allocateMemory, MEMORY_FILE, takeMemory } from "./memory.js";
import { Monitor, type Work } from "./monitor.js";

/** The name of an image's form as one read-only file system. */
export const PACKED_IMAGE = "erofs-1";
/** A file of this name in the run folder says that a machine is prepared. */
const READY_MARK = "ready";

/** Room for QEMU itself, and for the host's cache of the disks. */
const QEMU_MIB = BigInt(CODE_CACHE_MIB) + 128n;
const QEMU_THREADS = 256;

export function hostLimits(cpus: number, ramMib: bigint): Limits {
  return { memoryBytes: (ramMib + QEMU_MIB) << 20n, cpus, tasks: cpus + QEMU_THREADS };
}

/** Makes, finds and ends the virtual machines of one node. */
export class Machines {
  readonly connections: SavedConnections;
  /** The monitors of prepared machines stay open, so that `go` takes one round trip. */
  readonly #prepared = new Map<string, Monitor>();

  constructor(
    readonly paths: Paths,
    private readonly inputs: LocalBootInputs,
  ) {
    this.connections = new SavedConnections(paths, inputs.network);
  }

  jail({ instanceId, address }: Sandbox): Jail {
    return new Jail(this.paths.runDir(instanceId), this.paths.cgroup(instanceId), userFor(address));
  }

  memoryPath(instanceId: string): string {
    return join(this.paths.folder(instanceId), MEMORY_FILE);
  }

  basePath(instanceId: string): string {
    return join(this.paths.folder(instanceId), BASE_FILE);
  }

  isCopyOnWrite(instanceId: string): boolean {
    return existsSync(this.basePath(instanceId));
  }

  monitor<T>(instanceId: string, signal: AbortSignal | undefined, work: Work<T>): Promise<T> {
    const monitor =
      this.#prepared.get(instanceId) ?? new Monitor(monitorPath(this.paths.runDir(instanceId)));
    this.#prepared.delete(instanceId);
    return monitor.use(signal, work).finally(() => monitor.close());
  }

  /** Whether the instance has a machine that was fully prepared. It may or may not be running. */
  async isReady(instanceId: string): Promise<boolean> {
    return (
      existsSync(this.paths.runDir(instanceId).file(READY_MARK)) && this.paths.isAlive(instanceId)
    );
  }

  /**
   * Makes a new machine in place of any that the instance has, from the memory in `folder` if that is
   * given. A failure leaves none.
   */
  async prepare(sandbox: Sandbox, folder: string | undefined, signal: AbortSignal): Promise<void> {
    const { instanceId, resources } = sandbox;
    const { network, room } = this.inputs;
    const jail = this.jail(sandbox);
    const memory = this.memoryPath(instanceId);
    const savedDevices = folder && join(folder, DEVICES_FILE);
    if (existsSync(jail.dir.path)) await this.release(instanceId);
    // A power cut can undo their removal, and they may be hard links to a snapshot's files.
    await this.#removeMemory(instanceId);
    // Saved memory has the file system mounted, at the size that it had.
    if (!folder) await this.paths.disk(instanceId).grow(sandbox, room, signal);
    let isStarted = false;
    try {
      if (folder)
        await takeMemory(join(folder, MEMORY_FILE), memory, this.basePath(instanceId), room);
      else await allocateMemory(memory, vmMemoryMib(resources) << 20n, room);
      await this.#start(sandbox, jail, savedDevices);
      isStarted = true;
      milestone("The jail is made, and its launcher started");
      // The link is made while QEMU starts.
      const linked = Promise.all([network.guard(sandbox), network.connectTap(sandbox)]);
      linked.catch(() => {});
      const monitor = new Monitor(monitorPath(jail.dir));
      this.#prepared.set(instanceId, monitor);
      await monitor.use(signal, async () => {
        milestone("QEMU answers");
        // This comes first, because a hostile guest could have tampered with the saved devices.
        if (this.isCopyOnWrite(instanceId)) await withdrawBase(jail.dir, monitor);
        if (savedDevices) await loadDevices(jail, monitor, savedDevices);
        milestone("The devices are loaded");
      });
      await linked;
      await writeFile(jail.dir.file(READY_MARK), "");
    } catch (error) {
      const output = isStarted && !signal.aborted && (await jail.lastOutput());
      await this.release(instanceId);
      throw output ? new Error(`The machine did not start: ${messageOf(error)} ${output}`) : error;
    }
  }

  /** A machine that an earlier node prepared still waits, so it is told to go like any other. */
  async go(instanceId: string): Promise<void> {
    if (this.#prepared.has(instanceId)) {
      await this.monitor(instanceId, undefined, (monitor) => monitor.execute("cont"));
    } else {
      if (!(await this.isReady(instanceId))) throw new Error("The machine is gone.");
      await this.thaw(instanceId);
    }
    await remove(this.paths.runDir(instanceId).file("jail/initramfs"));
  }

  /** Lets a machine go on, if it stands still. */
  async thaw(instanceId: string): Promise<void> {
    await this.paths.servedDisk(instanceId).onShortage("wait");
    await this.monitor(instanceId, undefined, (monitor) => monitor.execute("cont"));
  }

  async release(instanceId: string): Promise<void> {
    this.#prepared.get(instanceId)?.close();
    this.#prepared.delete(instanceId);
    const link = await readIfPresent(this.paths.runDir(instanceId).file("link"));
    // QEMU cannot end while one of its writes waits. The guest has not seen that write succeed, so it may fail.
    await this.paths.servedDisk(instanceId).onShortage("fail");
    await Promise.all([
      killAll(this.paths.cgroup(instanceId)),
      link && this.inputs.network.removeLink(link),
    ]);
    await this.#removeMemory(instanceId);
    await this.paths.cleanUp(instanceId);
  }

  async #removeMemory(instanceId: string): Promise<void> {
    await Promise.all([this.memoryPath(instanceId), this.basePath(instanceId)].map(remove));
  }

  async #start(sandbox: Sandbox, jail: Jail, savedDevices: string | undefined): Promise<void> {
    const { instanceId, address, resources, bootResources } = sandbox;
    const { bundles, images, network, room } = this.inputs;
    const bundle = bundles.path(sandbox.bundleRef);
    const accelerator = acceleratorOf(bundle);
    // Saved memory keeps the size that it was booted with.
    const ramMib = (await stat(this.memoryPath(instanceId), { bigint: true })).size >> 20n;
    const link = network.linkName(address);
    const isCopyOnWrite = this.isCopyOnWrite(instanceId);
    const image = images.packedPath(sandbox.imageDigest, PACKED_IMAGE);
    if (isCopyOnWrite) {
      await offerBase(this.basePath(instanceId));
      await jail.prepare(bundle, { image }, {}, { memory: this.basePath(instanceId) });
    } else {
      await jail.prepare(bundle, { image }, { memory: this.memoryPath(instanceId) });
    }
    await writeFile(jail.dir.file("link"), link);
    await jail.cgroup.create(hostLimits(bootResources.vcpu, ramMib));
    if (!savedDevices) await writeInitramfs(jail.dir, sandbox, network);

    const args = [
      ...bareMachine(accelerator, bootResources.vcpu, ramMib),
      ...instanceDevices(ramMib, isCopyOnWrite),
      ...(savedDevices ? WARM_START : coldStart(accelerator)),
    ];
    const descriptors = [openTap(link, HOST_MAC)];
    try {
      descriptors.push(await this.paths.servedDisk(instanceId).openFile(room.reserve.claimedPath));
      if (savedDevices) descriptors.push(openSync(savedDevices, "r"));
      jail.start(args, accelerator === "kvm", descriptors, resources.diskMib << 20n);
    } finally {
      for (const fd of descriptors) closeSync(fd);
    }
  }
}
