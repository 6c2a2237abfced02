import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../journal/journal.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import type { Sandboxes } from "./sandboxes.js";
import type { Engine } from "./verb.js";

/** The frozen sandbox that a pause has kept. */
export interface Standby {
  /** The pause's snapshot, which has the same memory. */
  snapshotId: string;
  sinceMs: number;
  /** Unset if the pause left it to the policy, which may yet change. */
  askedSeconds?: number;
  /** The workload was ready, and no hook can have changed that. */
  staysReady: boolean;
}

interface Entry extends Standby {
  untilMs: number;
  memMib: number;
}

/**
 * The paused instances whose frozen sandboxes are kept. It is a cache, so none of it is journaled, and a
 * node ends the frozen sandboxes that it finds when it starts.
 */
export class Standbys {
  /** The oldest comes first. */
  readonly #entries = new Map<string, Entry>();

  constructor(
    private readonly journal: Journal,
    private readonly sandboxes: Sandboxes,
    private readonly engine: Pick<Engine, "idle" | "unlessBusy">,
  ) {
    sandboxes.on("end", (instanceId) => this.#entries.delete(instanceId));
    journal.on("instance", (record) => {
      const standby = this.#entries.get(idOf(record));
      if (standby) this.add(record, standby);
    });
  }

  add(record: InstanceRecord, standby: Standby): void {
    const { policy, resources } = record.instance;
    const untilMs = standby.sinceMs + 1000 * (standby.askedSeconds ?? policy?.standbySeconds ?? 0);
    this.#entries.set(idOf(record), { ...standby, untilMs, memMib: Number(resources.memMib) });
  }

  of(instanceId: string): Readonly<Entry> | undefined {
    return this.#entries.get(instanceId);
  }

  /** The oldest comes first. */
  ids(): string[] {
    return [...this.#entries.keys()];
  }

  /** The memory that they were promised. One that is being woken counts among those that run. */
  memMib(running: InstanceRecord[]): number {
    const counted = new Set(running.map(idOf));
    return [...this.#entries].reduce((sum, [id, it]) => sum + (counted.has(id) ? 0 : it.memMib), 0);
  }

  /** Hands the sandbox over to the instance's operation, which must wake it or release it. */
  take(record: InstanceRecord): Standby | undefined {
    const standby = this.#entries.get(idOf(record));
    this.#entries.delete(idOf(record));
    return standby?.snapshotId === record.pauseSnapshotId ? standby : undefined;
  }

  /** Ends the sandbox, unless the instance is busy or `isWorthKeeping` says so. */
  async drop(instanceId: string, isWorthKeeping?: () => Promise<boolean>): Promise<void> {
    if (!this.#entries.has(instanceId)) return;
    await this.engine.unlessBusy(instanceId, async () => {
      const record = this.journal.read.instance(instanceId);
      if (record.instance.state !== InstanceState.PAUSED) return void this.take(record);
      if (isWorthKeeping && (await isWorthKeeping())) return;
      await this.sandboxes.end(this.sandboxes.runtimeOf(record), instanceId, "release");
    });
  }

  /** Waits for the work that these instances have, and ends their sandboxes. A sweep gets any that stay. */
  async dropAll(ids = this.ids()): Promise<void> {
    await Promise.allSettled(ids.map((id) => this.engine.idle(id).then(() => this.drop(id))));
  }
}
