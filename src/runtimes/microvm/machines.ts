import { closeSync, existsSync, openSync } from "node:fs";
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { messageOf } from "../../core/errors.js";
import type { Limits } from "../../host/cgroup.js";
import { openTap } from "../../host/descriptors.js";
import { readIfPresent, remove } from "../../host/files.js";
import { vmMemoryMib } from "../limits.js";
import type { Materials } from "../local/materials.js";
import type { Places } from "../local/places.js";
import type { Sandbox } from "../runtime.js";
import { acceleratorOf } from "./bundle.js";
import {
  bareMachine,
  CODE_CACHE_MIB,
  coldStart,
  instanceDevices,
  WARM_START,
} from "./command-line.js";
import { writeInitramfs } from "./initramfs.js";
import { Jail, killAll, monitorPath, userFor } from "./jail.js";
import { MEMORY_FILE } from "./memory.js";
import { Monitor } from "./monitor.js";

/** The name of an image's form as one read-only file system. */
export const PACKED_IMAGE = "erofs-1";
/** A file of this name in the run folder says that a machine lacks only the word to go. */
const READY_MARK = "ready";

/** Room for QEMU itself, and for the host's cache of the disks. */
const QEMU_MIB = BigInt(CODE_CACHE_MIB) + 128n;
const QEMU_THREADS = 256;

export function hostLimits(cpus: number, ramMib: bigint): Limits {
  return { memoryBytes: (ramMib + QEMU_MIB) << 20n, cpus, tasks: cpus + QEMU_THREADS };
}

export interface Launch {
  /** Puts the guest's memory at this path. */
  provideMemory(path: string): Promise<void>;
  /** The file with the state of the devices. Unset for a cold boot. */
  savedDevices?: string;
  /** Runs once QEMU answers. */
  load?(monitor: Monitor): Promise<void>;
  /** The last thing before the guest runs. */
  beforeGo?(): Promise<void>;
}

/** Makes, finds and ends the virtual machines of one node. */
export class Machines {
  constructor(
    readonly places: Places,
    private readonly materials: Materials,
  ) {}

  jail({ instanceId, address }: Sandbox): Jail {
    return new Jail(
      this.places.runDir(instanceId),
      this.places.cgroup(instanceId),
      userFor(address),
    );
  }

  memoryPath(instanceId: string): string {
    return join(this.places.folder(instanceId), MEMORY_FILE);
  }

  monitor<T>(
    instanceId: string,
    signal: AbortSignal | undefined,
    work: (monitor: Monitor) => Promise<T>,
  ) {
    return Monitor.with(monitorPath(this.places.runDir(instanceId)), signal, work);
  }

  /** Whether an earlier launch has left a whole machine, though it may not have been told to go. */
  async isReady(instanceId: string): Promise<boolean> {
    return (
      existsSync(this.places.runDir(instanceId).file(READY_MARK)) && this.places.isAlive(instanceId)
    );
  }

  /** Makes a new machine in place of any that the instance has. A failure before it may go leaves none. */
  async launch(sandbox: Sandbox, plan: Launch, signal: AbortSignal): Promise<void> {
    const { instanceId, address } = sandbox;
    const { network } = this.materials;
    const jail = this.jail(sandbox);
    if (existsSync(jail.dir.path)) await this.release(instanceId);
    // A power cut can bring this name back, and its file may be a snapshot's.
    await remove(this.memoryPath(instanceId));
    let isStarted = false;
    let mayGo = false;
    try {
      await plan.provideMemory(this.memoryPath(instanceId));
      await this.#start(sandbox, jail, plan.savedDevices);
      isStarted = true;
      // The link is made while QEMU starts, and a failure is reported before the guest runs.
      const linked = Promise.all([network.repair(), network.connectTap(address)]);
      linked.catch(() => {});
      await this.monitor(instanceId, signal, async (monitor) => {
        await plan.load?.(monitor);
        await linked;
        await writeFile(jail.dir.file(READY_MARK), "");
        await plan.beforeGo?.();
        mayGo = true;
        await monitor.execute("cont");
      });
    } catch (error) {
      if (mayGo) throw error;
      const words = isStarted && !signal.aborted && (await jail.lastWords());
      await this.release(instanceId);
      throw words ? new Error(`The machine did not start: ${messageOf(error)} ${words}`) : error;
    }
    await remove(jail.dir.file("jail/initramfs"));
  }

  /** Lets a machine go on, if it stands still. */
  thaw(instanceId: string): Promise<void> {
    return this.monitor(instanceId, undefined, async (monitor) => {
      // A node that died may have left a save under way. It ends by itself, with nobody to read it.
      await monitor.execute("migrate_cancel");
      while ((await monitor.status()) === "finish-migrate");
      await monitor.execute("cont");
    });
  }

  async release(instanceId: string): Promise<void> {
    const link = await readIfPresent(this.places.runDir(instanceId).file("link"));
    await Promise.all([
      killAll(this.places.cgroup(instanceId)),
      link && this.materials.network.removeLink(link),
    ]);
    await remove(this.memoryPath(instanceId));
    await this.places.vacate(instanceId);
  }

  async #start(sandbox: Sandbox, jail: Jail, savedDevices: string | undefined): Promise<void> {
    const { instanceId, address, resources } = sandbox;
    const { bundles, images, network } = this.materials;
    const bundle = bundles.path(sandbox.bundleRef);
    const accelerator = acceleratorOf(bundle);
    const ramMib = vmMemoryMib(resources);
    const link = network.linkName(address);
    await jail.prepare(
      bundle,
      { image: images.packedPath(sandbox.imageDigest, PACKED_IMAGE) },
      { disk: this.places.disk(instanceId).path, memory: this.memoryPath(instanceId) },
    );
    await writeFile(jail.dir.file("link"), link);
    await jail.cgroup.create(hostLimits(resources.vcpu, ramMib));
    if (!savedDevices) await writeInitramfs(jail.dir, sandbox, network);

    const args = [
      ...bareMachine(accelerator, resources.vcpu, ramMib),
      ...instanceDevices(ramMib),
      ...(savedDevices ? WARM_START : coldStart(accelerator)),
    ];
    const descriptors = [await openTap(link)];
    try {
      if (savedDevices) descriptors.push(openSync(savedDevices, "r"));
      await jail.start(args, accelerator === "kvm", descriptors);
    } finally {
      for (const fd of descriptors) closeSync(fd);
    }
  }
}
