import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import { z } from "zod";
import { BaristaError } from "../../core/errors.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { readIfPresent, remove, syncPath, writeDurably } from "../../host/files.js";

const identitySchema = z.object({
  key: z.string(),
  certificate: z.string(),
  authority: z.string(),
});

const recordSchema = z.object({
  format: z.literal(1),
  identities: z.object({ guest: identitySchema, host: identitySchema }),
  /** hypeman's name for the instance's image. */
  image: z.string(),
  /** Set once a VM has run, and so has a disk to lose. */
  vmId: z.string().optional(),
  /** The VM went to Standby for a pause that may yet be undone, and counts as a frozen sandbox. */
  isFrozen: z.boolean().optional(),
  /** A cold boot from Standby has begun, and its copy of the disk may be the only one. */
  isDroppingMemory: z.boolean().optional(),
  /** The last cold boot had to take a new VM. */
  lostDisk: z.boolean().optional(),
});

export type VmRecord = z.infer<typeof recordSchema>;

/** The changes to the record of a VM that runs. */
export const AS_RUNNING = { isFrozen: undefined, isDroppingMemory: undefined };

/** What the node itself keeps of each instance's VM: one file in the instance's folder. */
export class Records {
  constructor(private readonly instancesDir: string) {}

  async find(instanceId: string): Promise<VmRecord | undefined> {
    const text = await readIfPresent(this.#path(instanceId));
    try {
      return text === undefined ? undefined : recordSchema.parse(JSON.parse(text));
    } catch {
      throw this.#unusable(instanceId, "damaged, or of a later release");
    }
  }

  async get(instanceId: string): Promise<VmRecord> {
    return (await this.find(instanceId)) ?? Promise.reject(this.#unusable(instanceId, "missing"));
  }

  async add(instanceId: string, record: Omit<VmRecord, "format">): Promise<void> {
    await mkdir(join(this.instancesDir, instanceId), { recursive: true });
    await writeDurably(this.#path(instanceId), JSON.stringify({ format: 1, ...record }));
    await syncPath(this.instancesDir);
  }

  /** It writes only what differs. An instance without a record is left without. */
  async change(instanceId: string, changes: Partial<VmRecord>): Promise<void> {
    const record = await this.find(instanceId);
    const text = JSON.stringify({ ...record, ...changes });
    if (record && text !== JSON.stringify(record)) await writeDurably(this.#path(instanceId), text);
  }

  remove(instanceId: string): Promise<void> {
    return remove(join(this.instancesDir, instanceId));
  }

  #path(instanceId: string): string {
    return join(this.instancesDir, instanceId, "vm.json");
  }

  #unusable(instanceId: string, why: string): BaristaError {
    const message = `${this.#path(instanceId)}, which holds the keys to the instance's VM, is ${why}. Put it back, or destroy the instance.`;
    return new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
  }
}
