import type { GuestChannel, GuestClient } from "../channel/guest-channel.js";
import { required } from "../core/required.js";
import type { Targets } from "../engine/verb.js";
import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Queries } from "../journal/queries.js";
import type { InstanceRecord, Manifest } from "../journal/records.js";
import type { Runtime, RuntimeSnapshots, Sandbox } from "../runtimes/runtime.js";
import { enter } from "./admission/transitions.js";
import type { Custody } from "./custody.js";
import type { Sandboxes } from "./sandboxes.js";
import { sandboxOf } from "./sandboxes.js";

/** The instance that an operation acts on, with the ways to its runtime and its guest. */
export class Target {
  constructor(
    readonly id: string,
    private readonly read: Queries,
    private readonly sandboxes: Sandboxes,
  ) {}

  /** As of the last commit. */
  get record(): InstanceRecord {
    return this.read.instance(this.id);
  }

  get sandbox(): Sandbox {
    return sandboxOf(this.record);
  }

  get runtime(): Runtime {
    return this.sandboxes.runtimeOf(this.record);
  }

  /** For steps that are planned only where the runtime keeps memory. */
  get snapshots(): RuntimeSnapshots {
    return required(this.runtime.snapshots, "the runtime's support for snapshots");
  }

  /** The snapshot that a resume would go on from. */
  get pause(): Manifest | undefined {
    return this.read.findSnapshot(this.record.pauseSnapshotId);
  }

  get channel(): GuestChannel {
    return this.sandboxes.channelTo(this.record);
  }

  get guest(): GuestClient {
    return this.channel.client;
  }

  authority(): Promise<string> {
    return this.sandboxes.authorityFor(this.record);
  }

  isAlive(): Promise<boolean> {
    return this.runtime.isAlive(this.id);
  }

  closeChannel(): void {
    this.sandboxes.closeChannel(this.id);
  }

  announceServing(opId: string): void {
    this.sandboxes.emit("serving", opId);
  }

  /** Ends the sandbox at once. */
  async release(): Promise<void> {
    await this.sandboxes.end(this.runtime, this.id, "release");
  }

  /** Ends the sandbox, and deletes the disk. */
  async destroy(): Promise<void> {
    await this.sandboxes.end(this.runtime, this.id, "destroy");
  }
}

export function instanceTargets(
  read: Queries,
  sandboxes: Sandboxes,
  custody: Custody,
): Targets<Target> {
  return {
    open: (id) => new Target(id, read, sandboxes),
    precheck(tx, id) {
      // While a substrate is down, its instances stay as they are.
      const runtime = sandboxes.runtimeOf(tx.edit(id));
      return () => runtime.probe();
    },
    begin: ({ stored, signal }) => custody.begin(stored, signal),
    abandon(tx, operation) {
      if (!operation.isComposite) enter(tx, operation, InstanceState.FAILED);
    },
  };
}
