import { hasStatus, ifPresent, path } from "./api.js";
import { INSTANCE_TAG, type Owner, taggedSchema } from "./owner.js";
import type { Records } from "./records.js";
import { isInStandby, type Vm } from "./vms.js";

const SNAPSHOT_TAG = "barista.snapshot_id";
/** In place of a snapshot's id, for the copy through which a VM drops its memory. */
const TEMPORARY = "passing";

export interface Copy {
  id: string;
  hasMemory: boolean;
}

/** The daemon's own snapshots, here called copies. Each is of a VM at rest, with its disk. */
export class Copies {
  constructor(
    private readonly owner: Owner,
    private readonly records: Records,
  ) {}

  /** Makes the copy for one of the node's snapshots, in place of any from an earlier try. */
  async make(vm: Vm, instanceId: string, snapshotId: string, signal: AbortSignal): Promise<Copy> {
    for (const { id } of await this.#find(instanceId, snapshotId)) await this.#delete(id);
    const tags = { [INSTANCE_TAG]: instanceId, [SNAPSHOT_TAG]: snapshotId };
    const hasMemory = isInStandby(vm);
    const json = { kind: hasMemory ? "Standby" : "Stopped", tags: this.owner.tags(tags) };
    const route = path`/instances/${vm.id}/snapshots`;
    const { id } = await this.owner.api.read(taggedSchema, route, { method: "POST", json, signal });
    return { id, hasMemory };
  }

  /** Makes a VM that is at rest what its copy was. It returns false if the copy is gone. */
  async putBack(vm: Vm, { id, hasMemory }: Copy): Promise<boolean> {
    const json = { target_state: hasMemory ? "Standby" : "Stopped" };
    const route = path`/instances/${vm.id}/snapshots/${id}/restore`;
    return !!(await ifPresent(this.owner.api.send(route, { method: "POST", json })));
  }

  /**
   * Takes a VM from Standby to Stopped, with its disk, or finishes an earlier try. The daemon has no
   * verb for that, so the way leads through a copy. It returns false if the daemon makes none.
   */
  async dropMemory(vm: Vm | undefined, instanceId: string, signal: AbortSignal): Promise<boolean> {
    const { records } = this;
    const { isDroppingMemory } = await records.get(instanceId);
    const [earlier] = isDroppingMemory ? await this.#find(instanceId, TEMPORARY) : [];
    let id = earlier?.id;
    if (!id && vm && isInStandby(vm)) {
      await records.change(instanceId, { isDroppingMemory: true });
      try {
        ({ id } = await this.make(vm, instanceId, TEMPORARY, signal));
      } catch (error) {
        await records.change(instanceId, { isDroppingMemory: undefined });
        if (hasStatus(error, 501)) return false;
        throw error;
      }
    }
    // The daemon empties the VM's folder first, so meanwhile the copy is the only disk.
    if (id && !(vm && (await this.putBack(vm, { id, hasMemory: false })))) {
      throw new Error(
        `hypeman lost the VM while it restored its snapshot ${id}, which has the disk. Fork it there before you destroy the instance.`,
      );
    }
    await records.change(instanceId, { isDroppingMemory: undefined });
    if (id) await this.#delete(id);
    return true;
  }

  async removeUnless(isKept: (snapshotId: string) => boolean): Promise<void> {
    for (const { id, tags } of await this.owner.list(taggedSchema, "/snapshots")) {
      const { [SNAPSHOT_TAG]: snapshotId, [INSTANCE_TAG]: instanceId = "" } = tags;
      if (!snapshotId) continue;
      const isNeeded =
        snapshotId === TEMPORARY
          ? (await this.records.find(instanceId))?.isDroppingMemory
          : isKept(snapshotId);
      if (!isNeeded) await this.#delete(id);
    }
  }

  #find(instanceId: string, snapshotId: string) {
    const tags = { [INSTANCE_TAG]: instanceId, [SNAPSHOT_TAG]: snapshotId };
    return this.owner.list(taggedSchema, "/snapshots", tags);
  }

  #delete(id: string): Promise<void> {
    return this.owner.api.delete(path`/snapshots/${id}`);
  }
}
