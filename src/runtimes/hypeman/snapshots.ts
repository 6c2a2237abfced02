import { readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { z } from "zod";
import { BaristaError } from "../../core/errors.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { readIfPresent, remove, syncPath } from "../../host/files.js";
import { snapshotIdOf } from "../../snapshots/snapshot-store.js";
import { bytesToWriteOut } from "../limits.js";
import type { RuntimeSnapshots, Sandbox, SavePurpose, Thawed } from "../runtime.js";
import type { Components } from "./components.js";
import { AS_RUNNING } from "./records.js";
import { factsOf } from "./server.js";
import { isInStandby } from "./vms.js";

const STANDBY_FILE = "standby.json";
const standbySchema = z.object({ format: z.literal(1), serverVersion: z.string().optional() });

const COPY_FILE = "copy.json";
const copySchema = z.object({ format: z.literal(1), id: z.string(), hasMemory: z.boolean() });

/**
 * Memory and disks stay with the daemon, and the node's folders only describe them. A pause is its
 * Standby. A snapshot's disk is a copy of the whole VM, and so brings the memory back with it.
 */
export class HypemanSnapshots implements RuntimeSnapshots {
  /** The daemon may well keep its files on the same disk as the node. */
  readonly bytesToPause = bytesToWriteOut;

  constructor(private readonly components: Components) {}

  hasBundle(bundleRef: string): boolean {
    return this.components.bundles.has(bundleRef);
  }

  bytesFreedByRestore(savedBytes: number): number {
    return savedBytes;
  }

  /** The daemon does not tell how much of a disk is used. */
  async bytesToCopy(): Promise<number> {
    return 0;
  }

  async save(
    { instanceId }: Sandbox,
    folder: string,
    _: SavePurpose,
    signal: AbortSignal,
  ): Promise<void> {
    const { records, vms } = this.components;
    const standby: z.infer<typeof standbySchema> = {
      format: 1,
      serverVersion: await serverVersion(this.components),
    };
    await writeFile(join(folder, STANDBY_FILE), JSON.stringify(standby));
    await records.change(instanceId, { isFrozen: true, lostDisk: undefined });
    await vms.request(await vms.existing(instanceId, signal), "standby");
    const vm = await vms.existing(instanceId, signal);
    if (!isInStandby(vm)) throw new Error(`hypeman saved no memory, and the VM is ${vm.state}.`);
  }

  async keepsConnections(): Promise<boolean> {
    return false;
  }

  async thaw({ instanceId }: Sandbox): Promise<Thawed> {
    await wake(this.components, instanceId);
    return { needsRestoreDuties: true };
  }

  /** The daemon keeps the image until the guest runs. */
  async neverRan(instanceId: string): Promise<boolean> {
    return isInStandby(await this.components.vms.settled(instanceId));
  }

  async copyDisk(instanceId: string, folder: string, signal: AbortSignal): Promise<void> {
    const { vms, copies } = this.components;
    const vm = await vms.existing(instanceId, signal);
    // A cold boot that was left half done has the disk in a copy of its own.
    if (!isInStandby(vm)) await copies.dropMemory(vm, instanceId, signal);
    const copy = await copies.make(vm, instanceId, snapshotIdOf(folder), signal);
    await writeFile(join(folder, COPY_FILE), JSON.stringify({ format: 1, ...copy }));
  }

  async takeDisk(instanceId: string, folder: string): Promise<void> {
    const { vms, copies } = this.components;
    const text = await readIfPresent(join(folder, COPY_FILE));
    if (text === undefined) return;
    const copy = copySchema.parse(JSON.parse(text));
    if (!(await copies.putBack(await vms.existing(instanceId), copy))) {
      const message = `hypeman no longer has its snapshot ${copy.id}. Resume another.`;
      throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
    }
    await this.components.records.change(instanceId, { isDroppingMemory: undefined });
    await remove(join(folder, COPY_FILE));
    await syncPath(folder);
  }
}

/** Throws unless the daemon still has the memory that the folder describes, and can restore it. */
export async function checkRestorable(
  components: Components,
  instanceId: string,
  folder: string,
  signal: AbortSignal,
): Promise<void> {
  const [vm, now] = await Promise.all([
    components.vms.existing(instanceId, signal),
    serverVersion(components),
  ]);
  if (vm.state === "Stopped") {
    const message = "hypeman no longer has the VM's memory.";
    throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
  }
  const text = await readFile(join(folder, STANDBY_FILE), "utf8");
  const then = standbySchema.parse(JSON.parse(text)).serverVersion;
  if (then === now || !isInStandby(vm)) return;
  const [saved, current] = [then, now].map((version) => version ?? "of an unknown version");
  const message = `The memory was saved by hypeman ${saved}, and the server is now hypeman ${current}.`;
  throw new BaristaError(ErrorReason.BUNDLE_MISMATCH, message);
}

/** Takes a VM from Standby to Running, unless it is there already. */
export async function wake({ records, vms }: Components, instanceId: string): Promise<void> {
  const vm = await vms.existing(instanceId);
  if (isInStandby(vm)) await vms.request(vm, "restore");
  const { state } = await vms.existing(instanceId);
  if (state !== "Running") throw new Error(`hypeman did not restore the VM, which is ${state}.`);
  await records.change(instanceId, AS_RUNNING);
}

/** The version is all that a server tells of its hypervisors and its kernel. */
async function serverVersion({ owner }: Components): Promise<string | undefined> {
  return (await factsOf(owner.api))?.server.version;
}
