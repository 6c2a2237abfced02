import { link, writeFile } from "node:fs/promises";
import { join } from "node:path";
import type { BundleStore } from "../../bundles/index.js";
import { vmMemoryMib } from "../limits.js";
import { LocalSnapshots } from "../local/local-runtime.js";
import { isInStandby } from "../local/standby.js";
import type { RuntimeSnapshots, Sandbox, SavePurpose, Thawed } from "../runtime.js";
import { gatherMemory } from "./copy-on-write.js";
import { DEVICES_FILE, MAX_DEVICES_BYTES, saveDevices } from "./devices.js";
import { untilIdle } from "./idle.js";
import type { Machines } from "./machines.js";
import { detachMemory, MEMORY_FILE } from "./memory.js";

/** Linux's default `dirty_ratio`: writers wait once this share of memory holds unwritten files. */
const DIRTY_SHARE = 0.2;

/** Saves virtual machines. Only their devices are written: their memory is a file already. */
export class MicrovmSnapshots extends LocalSnapshots implements RuntimeSnapshots {
  constructor(
    private readonly machines: Machines,
    bundles: BundleStore,
  ) {
    super(machines.paths, bundles);
  }

  bytesToPause(): number {
    return MAX_DEVICES_BYTES;
  }

  /** The saved file goes on as the machine's memory. */
  bytesFreedByRestore(): number {
    return 0;
  }

  async bytesToCopy({ instanceId, resources }: Sandbox): Promise<number> {
    const { paths } = this;
    // The file may hold far more than the machine has touched since its resume, so all of it counts.
    const memoryBytes = (await paths.isAlive(instanceId))
      ? Number(vmMemoryMib(resources) << 20n)
      : 0;
    const unwritten = Math.ceil(DIRTY_SHARE * memoryBytes);
    return memoryBytes + (await paths.disk(instanceId).bytesToCopy(unwritten));
  }

  async save(
    sandbox: Sandbox,
    folder: string,
    purpose: SavePurpose,
    signal: AbortSignal,
  ): Promise<void> {
    const { machines } = this;
    const { instanceId } = sandbox;
    const jail = machines.jail(sandbox);
    const memory = machines.memoryPath(instanceId);
    const disk = machines.paths.servedDisk(instanceId);
    if (purpose === "pause") await untilIdle(jail.dir);
    // QEMU stops only once no write is under way. It saves a failed write with the devices, and retries it later.
    await disk.onShortage("fail");
    const devices = await machines.monitor(instanceId, signal, async (monitor) => {
      await monitor.execute("stop");
      return saveDevices(jail, monitor);
    });
    await disk.checkNotLost();
    if (machines.isCopyOnWrite(instanceId)) {
      await gatherMemory(jail.dir, machines.basePath(instanceId), memory, signal);
    }
    await Promise.all([
      writeFile(join(folder, DEVICES_FILE), devices),
      link(memory, join(folder, MEMORY_FILE)),
      disk.sync(),
      machines.paths.disk(instanceId).sync(),
      machines.connections.save(sandbox, folder),
    ]);
    if (purpose === "copy") await detachMemory(join(folder, MEMORY_FILE), signal);
  }

  async keepsConnections(): Promise<boolean> {
    return true;
  }

  async thaw(sandbox: Sandbox): Promise<Thawed> {
    await this.machines.thaw(sandbox.instanceId);
    await this.machines.connections.afterThaw(sandbox);
    return { needsRestoreDuties: true };
  }

  /** Of a restore there is no need to know: its machine outlives its node, and the next `go` runs it. */
  async neverRan(instanceId: string): Promise<boolean> {
    return isInStandby(this.paths.runDir(instanceId));
  }
}
