import { ifPresent, isRefusal, path } from "./api.js";
import { INSTANCE_TAG, type Owner, taggedSchema } from "./owner.js";
import { isInStandby, type Vm } from "./vms.js";

const SNAPSHOT_TAG = "barista.snapshot_id";

export interface Copy {
  id: string;
  hasMemory: boolean;
}

/** The daemon's own snapshots, here called copies. Each is of a VM at rest, with its disk. */
export class Copies {
  /** The instances that have a copy which belongs to no snapshot, and is still needed. */
  readonly #waking = new Set<string>();

  constructor(private readonly owner: Owner) {}

  /** Makes the copy for one of the node's snapshots, in place of any from an earlier try. */
  async make(vm: Vm, instanceId: string, snapshotId: string, signal: AbortSignal): Promise<Copy> {
    const tags = { [INSTANCE_TAG]: instanceId, [SNAPSHOT_TAG]: snapshotId };
    for (const { id } of await this.owner.list(taggedSchema, "/snapshots", tags)) {
      await this.#delete(id);
    }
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
   * Takes a VM from Standby to Stopped, with its disk. The daemon has no verb for that, so the way
   * leads through a copy. It returns false if the daemon makes none.
   */
  async dropMemory(vm: Vm, instanceId: string, signal: AbortSignal): Promise<boolean> {
    this.#waking.add(instanceId);
    try {
      const { id } = await this.make(vm, instanceId, "none", signal);
      const isBack = await this.putBack(vm, { id, hasMemory: false });
      if (!isBack) throw new Error(`hypeman lost its snapshot ${id}. Try again.`);
      await this.#delete(id);
      return true;
    } catch (error) {
      if (isRefusal(error, 501)) return false;
      throw error;
    } finally {
      this.#waking.delete(instanceId);
    }
  }

  async removeUnless(isKept: (snapshotId: string) => boolean): Promise<void> {
    for (const { id, tags } of await this.owner.list(taggedSchema, "/snapshots")) {
      const { [SNAPSHOT_TAG]: snapshotId, [INSTANCE_TAG]: instanceId = "" } = tags;
      if (!snapshotId || isKept(snapshotId) || this.#waking.has(instanceId)) continue;
      await this.#delete(id);
    }
  }

  #delete(id: string): Promise<void> {
    return this.owner.api.delete(path`/snapshots/${id}`);
  }
}
