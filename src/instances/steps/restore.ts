import { equals } from "@bufbuild/protobuf";
import { BaristaError, messageOf } from "../../core/errors.js";
import { milestone } from "../../core/milestones.js";
import {
  ErrorReason,
  EventType,
  ResourcesSchema,
  SnapshotOrigin,
  WakeKind,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { bootResourcesOf, type Manifest } from "../../journal/records.js";
import type { Started } from "../../runtimes/runtime.js";
import type { Addresses } from "../addresses.js";
import type { Capacity } from "../admission/capacity.js";
import { checkRestorable, memoryRefused } from "../admission/restorable.js";
import type { Host } from "../host.js";
import type { SnapshotCatalog } from "../snapshot-catalog.js";
import { amended, hasMemory } from "../snapshot-catalog.js";
import type { Standbys } from "../standbys.js";
import type { Run, Step } from "../verb.js";
import { checkIsolation, coldBoot, planBoot } from "./boot.js";
import type { Capturer } from "./capture.js";
import type { Copies } from "./copies.js";
import { reconfigure, runRestoreDuties } from "./guest-kernel.js";

/** The reasons that say that memory will never restore, as opposed to not just now. */
const REFUSALS = [
  ErrorReason.BUNDLE_MISMATCH,
  ErrorReason.CPU_CLASS_MISMATCH,
  ErrorReason.SNAPSHOT_INVALIDATED,
];

/** Deleting a large image takes far longer than the wake, and would slow the first reply. */
const QUIET_AFTER_THAW_MS = 50;

/** It takes the place of the steps after a restore whose memory is refused. */
export const coldBootStep: Step = { name: "cold-boot", isPlanned: () => false, run: coldBoot };

/** Runs an instance's paused memory, for a resume or a fork. */
export class Restorer {
  constructor(
    private readonly host: Host,
    private readonly catalog: SnapshotCatalog,
    private readonly copies: Copies,
    private readonly capturer: Capturer,
    private readonly addresses: Addresses,
    private readonly standbys: Standbys,
    private readonly capacity: Capacity,
  ) {}

  /** Restores the memory. If that is refused, it plans a cold boot instead and returns nothing. */
  async restore(run: Run<{ requireMemory: boolean }>): Promise<Started | undefined> {
    if (run.target.record.addressIsNew) await this.addresses.updateFirewall();
    const outcome = await this.#runMemory(run).catch((caught) => this.#refusalIn(run, caught));
    // The share for the next pause is taken only now, so that the first reply does not wait for it.
    await this.capacity.tryAdjustReserve();
    if (!(outcome instanceof BaristaError)) return outcome;
    if (run.request.requireMemory) throw memoryRefused(outcome);
    checkIsolation(run);

    await run.target.release();
    const kept = await this.#setMemoryAside(run);
    const result = "the memory was not restored, and the workload gets a cold boot on its disk";
    const where = kept ? ` It is kept in snapshot ${kept}.` : "";
    run.degrade(`${ErrorReason[outcome.reason]}: ${result}. ${outcome.message}${where}`);
    planBoot(run);
    run.operation.wakeKind = WakeKind.COLD_BOOT;
    run.replan(coldBootStep.name);
    run.store((tx) => {
      tx.edit(run.target.id).wokeWithoutMemory = true;
    });
    return undefined;
  }

  /**
   * Whether the instance's paused memory has run. A mark that the runtime proves wrong is taken away.
   * A release may destroy that proof, so ask first.
   */
  async hasMemoryRun({ target }: Run): Promise<boolean> {
    const { files } = this.catalog;
    const id = target.record.pauseSnapshotId;
    if (!(await files.isUsed(id))) return false;
    if (!(await target.snapshots.neverRan(target.id))) return true;
    await files.unmarkUsed(id);
    return false;
  }

  /**
   * Makes the operation's working copy of a snapshot the instance's pause, as if it had been paused
   * when the snapshot was taken. `diskId` is the snapshot whose disk it takes.
   */
  async takeWorkingCopy(run: Run, original: Manifest, diskId: string): Promise<void> {
    const { id: instanceId, snapshots } = run.target;
    const snapshotId = run.notes.workingCopyId;
    await snapshots.takeDisk(instanceId, this.catalog.files.folder(diskId, "disk"));
    const origin = SnapshotOrigin.PAUSE;
    await this.catalog.insert(run, amended(original, { snapshotId, instanceId, name: "", origin }));
    run.store((tx) => {
      const record = tx.edit(instanceId);
      record.pauseSnapshotId = snapshotId;
      record.bundleRef = original.snapshot.runtimeBundleRef;
      record.guestAddress = original.guestAddress;
      // The instance keeps its size, though it may have grown since.
      const booted = bootResourcesOf(original);
      const hasGrown = !equals(ResourcesSchema, booted, record.instance.resources);
      record.instance.bootResources = hasGrown ? booted : undefined;
      record.incarnation = run.operation.opId;
    });
  }

  async #runMemory(run: Run): Promise<Started> {
    if (await this.#wakeStandby(run)) return {};
    const { files } = this.catalog;
    const { target, signal, operation } = run;
    const { record, runtime, sandbox } = target;
    const id = record.pauseSnapshotId;
    const memory = {
      folder: files.folder(id, "memory"),
      allowChanges: (file: string) => files.allowChanges(id, file),
    };
    // Memory that has run is not checked again: its sandbox is adopted, or it is lost.
    const hasRun = await this.hasMemoryRun(run);
    if (!hasRun) {
      checkRestorable(this.host, runtime, record, target.pause);
      await files.check(id, "memory", "quick");
      await this.copies.expandMemory(run, id);
      milestone("The snapshot is checked");
      await runtime.prepare(sandbox, { memory }, signal);
      await files.markUsed(id);
    }
    const started = await runtime.go(sandbox, { memory }, signal);
    // The node may have died, or the runtime failed, in the very act of waking a standby.
    if (hasRun && runtime.standby) await target.snapshots.thaw(sandbox);
    if (!hasRun || !operation.wakeKind) operation.wakeKind = WakeKind.DISK;
    milestone("The runtime loads the memory");
    if (started.shortfall) run.degrade(started.shortfall);
    const { hostEntropyAndClock, standIns } = started;
    if (hostEntropyAndClock && !standIns && !record.instance.bootResources) announceIfServing(run);
    try {
      const report = await runRestoreDuties(run);
      await reconfigure(run, standIns?.paths);
      if (report) announce(run, report);
    } finally {
      await standIns
        ?.clear()
        .catch((error) => run.degrade(`empty files are left in a mount (${messageOf(error)})`));
    }
    return started;
  }

  /** Thaws the sandbox that the pause has kept, and says whether it could. Nothing is lost if not. */
  async #wakeStandby(run: Run): Promise<boolean> {
    const { files } = this.catalog;
    const { record, runtime, sandbox } = run.target;
    const standby = this.standbys.take(record);
    if (!standby) return false;
    await files.markUsed(standby.snapshotId);
    milestone("The memory is marked as used");
    const folder = files.folder(standby.snapshotId, "memory");
    const thawed = await runtime.standby?.wake(sandbox, folder, run.signal).catch(() => undefined);
    if (!thawed) return false;
    milestone("The sandbox is thawed");
    const report = thawed.needsRestoreDuties ? await runRestoreDuties(run) : "";
    if (report !== undefined) announce(run, report);
    run.notes.staysReady = standby.staysReady;
    announceIfServing(run);
    run.quietMs = QUIET_AFTER_THAW_MS;
    return true;
  }

  /** Says why the memory can never run, if it is to blame for the failure. Any other failure is thrown. */
  async #refusalIn(run: Run, caught: unknown): Promise<BaristaError> {
    run.signal.throwIfAborted();
    const error = BaristaError.from(caught);
    if (REFUSALS.includes(error.reason)) return error;
    if (await this.hasMemoryRun(run)) {
      if (await run.target.isAlive()) throw error;
      const message = `The memory has already run once, and that sandbox has ended: ${error.message}`;
      return new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
    }
    const id = run.target.record.pauseSnapshotId;
    const damage = await this.catalog.files
      .check(id, "memory", "thorough")
      .catch(BaristaError.from);
    if (damage?.reason === ErrorReason.SNAPSHOT_INVALIDATED) return damage;
    const advice = `The memory is kept, so try again. To do without it, run "barista snapshot delete ${id}" first.`;
    throw new BaristaError(error.reason, `${error.message} ${advice}`, { cause: error });
  }

  /** Memory that was refused may restore elsewhere or later, so it is kept with the disk that it needs. */
  async #setMemoryAside(run: Run): Promise<string | undefined> {
    const { catalog } = this;
    const { pause } = run.target;
    // A working copy has its original, and memory that has run has no disk to go with.
    const isCopy = run.notes.workingCopyId !== "";
    if (!hasMemory(pause) || isCopy || (await catalog.files.isUsed(pause.snapshot.snapshotId))) {
      run.store((tx) => catalog.dropPause(run, tx));
      return undefined;
    }
    const { snapshotId } = pause.snapshot;
    await this.capturer.keepPause(run, pause, SnapshotOrigin.REFUSED);
    run.operation.snapshotId = snapshotId;
    run.store((tx) => catalog.pruneAutomatic(run, tx, snapshotId));
    return snapshotId;
  }
}

/** Requests need not wait for the rest of the operation, unless a hook or a ready command must run first. */
function announceIfServing({ target, notes, operation }: Run): void {
  const { readyCmd, postRestore } = target.sandbox.bootstrap;
  if (notes.staysReady || (readyCmd.length === 0 && !postRestore?.cmd.length))
    target.announceServing(operation.opId);
}

function announce(run: Run, report: string): void {
  const from = WakeKind[run.operation.wakeKind].toLowerCase();
  run.emit(EventType.RESTORED, `from=${from} ${report}`.trimEnd());
}
