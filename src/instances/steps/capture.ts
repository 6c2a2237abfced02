import type { BaristaError } from "../../core/errors.js";
import { milestone } from "../../core/milestones.js";
import type { SnapshotOrigin } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { InstanceState, SnapshotKind } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Manifest } from "../../journal/records.js";
import type { SavePurpose } from "../../runtimes/runtime.js";
import { enter } from "../admission/transitions.js";
import type { SnapshotCatalog } from "../snapshot-catalog.js";
import { amended, hasMemory } from "../snapshot-catalog.js";
import type { Run } from "../verb.js";
import type { Copies } from "./copies.js";
import { closeChannelUnlessKept, flushGuest, thawSandbox } from "./guest-kernel.js";
import type { Cause } from "./hooks.js";
import { thaw } from "./hooks.js";

/** Writes an instance's memory and disk into the files of a snapshot. */
export class Capturer {
  constructor(
    private readonly catalog: SnapshotCatalog,
    private readonly copies: Copies,
  ) {}

  /** Freezes the workload and writes its memory for the operation's snapshot. It stays frozen. */
  async saveMemory(run: Run, purpose: SavePurpose): Promise<void> {
    const { target } = run;
    const folder = await this.catalog.files.begin(run.notes.snapshotId, "memory");
    if (purpose === "pause") target.closeChannel();
    else await closeChannelUnlessKept(run);
    run.operation.frozeWorkload = true;
    milestone("Logs are fetched and room is made");
    await target.snapshots.save(target.sandbox, folder, purpose, run.signal);
    milestone("The disk is synced");
  }

  /** Copies the memory and the disk of a running instance. The workload stands still only for this. */
  copyRunning(run: Run): Promise<void> {
    return this.copies.withRoom(run, async () => {
      const frozenAt = performance.now();
      await run.target.channel.whileFrozen(async () => {
        await flushGuest(run, "save");
        await this.saveMemory(run, "copy");
        await this.#copyDisk(run, run.notes.snapshotId);
        await thawSandbox(run);
      });
      run.operation.frozenMs = performance.now() - frozenAt;
    });
  }

  /** Makes what `copyRunning` wrote durable. */
  async sealRunning(run: Run, origin: SnapshotOrigin): Promise<Manifest> {
    const { files } = this.catalog;
    const manifest = this.catalog.describe(run, SnapshotKind.MEMORY_AND_DISK, origin);
    await files.seal(manifest.snapshot, "memory");
    await files.addChecksums(run.notes.snapshotId);
    await files.seal(manifest.snapshot, "disk");
    return manifest;
  }

  /** Copies a paused or stopped instance, with its memory if it has any, into the operation's snapshot. */
  async copyAtRest(run: Run, origin: SnapshotOrigin): Promise<Manifest> {
    const { pause } = run.target;
    let manifest = this.catalog.describe(run, SnapshotKind.DISK_ONLY, origin);
    if (hasMemory(pause)) {
      const { snapshotId, createdAt } = manifest.snapshot;
      await this.catalog.files.copy(pause.snapshot.snapshotId, snapshotId, "memory", run.signal);
      // The keys are those under which the memory was saved, whatever the host is now.
      manifest = {
        ...amended(pause, { snapshotId, createdAt, origin }),
        instance: manifest.instance,
      };
    }
    await this.#sealDisk(run, manifest);
    return manifest;
  }

  /** Gives the pause a copy of the disk, which makes it a snapshot that outlives the instance's own. */
  async keepPause(run: Run, pause: Manifest, origin: SnapshotOrigin): Promise<void> {
    const kept = amended(pause, { origin });
    await this.#sealDisk(run, kept);
    await this.catalog.insert(run, kept);
    run.store((tx) => {
      tx.edit(run.target.id).pauseSnapshotId = "";
    });
  }

  /** Drops what a failed capture wrote, and lets the workload go on if it still can. */
  async abandon(run: Run, error: BaristaError, cause: Cause): Promise<void> {
    const { operation, stored, target } = run;
    operation.snapshotId = "";
    // The files go first, because they may be what fills the disk. A sweep gets those that will not go.
    await this.catalog.removeLeftovers(run).catch(() => {});

    if (await target.isAlive()) {
      await thaw(run, cause);
      run.degrade(`the ${operation.kind} was undone and the instance runs on`);
      run.store((tx) => enter(tx, stored, InstanceState.RUNNING));
    } else {
      await target.release();
      const detail = `the sandbox ended during a ${operation.kind}: ${error.message}`;
      run.degrade("the sandbox has ended, so its memory is lost, and its disk is kept");
      run.store((tx) => enter(tx, stored, InstanceState.STOPPED, { detail }));
    }
  }

  async #copyDisk({ target, signal }: Run, snapshotId: string): Promise<void> {
    const folder = await this.catalog.files.begin(snapshotId, "disk");
    await target.snapshots.copyDisk(target.id, folder, signal);
  }

  async #sealDisk(run: Run, { snapshot }: Manifest): Promise<void> {
    await this.copies.withRoom(run, () => this.#copyDisk(run, snapshot.snapshotId));
    await this.catalog.files.seal(snapshot, "disk");
  }
}
