// What runsc and microvm have in common: sandboxes that are processes of this host, on the node's network.
import type { BundleStore } from "../../bundles/index.js";
import type { Tidying } from "../../disks/tidy.js";
import { kill } from "../../host/processes.js";
import type { Room } from "../../host/room.js";
import type { Network } from "../../network/network.js";
import type { VolumeStore } from "../../volumes/volume-store.js";
import type { BootInputs } from "../boot-inputs.js";
import { askAgent, connectToAgent } from "../connect.js";
import type { Sandbox } from "../runtime.js";
import type { Paths } from "./paths.js";

export interface LocalBootInputs extends BootInputs {
  network: Network;
  room: Room;
  /** Holds a folder for each instance. */
  instancesDir: string;
  volumes: VolumeStore;
}

export const LOCAL_CAPABILITIES = {
  memorySnapshot: true,
  diskSnapshot: true,
  liveCheckpoint: true,
  guestAgent: true,
  nodeNetwork: true,
  diskQuota: true,
  standby: true,
  egressControl: true,
  resize: true,
  capsuleExport: true,
  capsuleImport: true,
};

export abstract class LocalRuntime {
  readonly connect = connectToAgent;
  readonly askAgent = askAgent;

  constructor(
    protected readonly paths: Paths,
    private readonly room: Room,
  ) {}

  growDisk(sandbox: Sandbox, signal: AbortSignal) {
    return this.paths.disk(sandbox.instanceId).grow(sandbox, this.room, signal);
  }

  create(sandbox: Sandbox, signal: AbortSignal) {
    return this.paths.disk(sandbox.instanceId).ensure(sandbox, signal);
  }

  isAlive(instanceId: string) {
    return this.paths.isAlive(instanceId);
  }

  async cpuSeconds(instanceId: string): Promise<number> {
    return (await this.paths.cgroup(instanceId).usage()).cpuSeconds;
  }

  async kill(instanceId: string): Promise<void> {
    const { paths } = this;
    const [pid, members] = await Promise.all([
      paths.runDir(instanceId).pid("sandbox"),
      paths.cgroup(instanceId).pids(),
    ]);
    if (pid && members.includes(pid)) kill(pid);
  }

  list() {
    return this.paths.list();
  }

  usage(instanceId: string) {
    return this.paths.usage(instanceId);
  }

  /** All that outlives the sandboxes belongs to the node's network, and goes with that. */
  async close(): Promise<void> {}
}

export abstract class LocalSnapshots {
  constructor(
    protected readonly paths: Paths,
    protected readonly bundles: BundleStore,
  ) {}

  hasBundle(bundleRef: string) {
    return this.bundles.has(bundleRef);
  }

  copyDisk(instanceId: string, folder: string, signal: AbortSignal) {
    return this.paths.disk(instanceId).copyTo(folder, signal);
  }

  takeDisk(instanceId: string, folder: string) {
    return this.paths.disk(instanceId).takeFrom(folder);
  }

  tidyDisk(instanceId: string, tidying: Tidying) {
    return this.paths.disk(instanceId).tidy(tidying);
  }
}
