import { create } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { required } from "../core/required.js";
import { templateHash } from "../core/snapshot-keys.js";
import type { Snapshot } from "../gen/barista/node/v1alpha1/node_pb.js";
import {
  HookOutcomeSchema,
  SnapshotKind,
  SnapshotOrigin,
  SnapshotSchema,
  SnapshotTier,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../journal/journal.js";
import type { Manifest } from "../journal/records.js";
import { manifestOf } from "../journal/records.js";
import {
  byOperation,
  deleteIfLast,
  hasOtherReferences,
  LIST,
} from "../journal/snapshot-references.js";
import type { Transaction } from "../journal/transaction.js";
import type { SnapshotStore } from "../snapshots/snapshot-store.js";
import type { Host } from "./host.js";
import type { Run } from "./verb.js";

/** The workload's snapshots are counted apart from these, which a guest must not be able to push out. */
const SET_ASIDE = [SnapshotOrigin.DISPLACED, SnapshotOrigin.REFUSED];

export const hasMemory = (manifest: Manifest | undefined): manifest is Manifest =>
  manifest?.snapshot.kind === SnapshotKind.MEMORY_AND_DISK;

/** The same manifest, with these fields of its snapshot changed. */
export function amended(manifest: Manifest, changes: Partial<Snapshot>): Manifest {
  return { ...manifest, snapshot: { ...manifest.snapshot, ...changes } };
}

/** Keeps the journal's manifests in step with the snapshots' files. */
export class SnapshotCatalog {
  constructor(
    private readonly journal: Journal,
    readonly files: SnapshotFiles,
    private readonly host: Host,
    /** How many of the snapshots that the node makes unasked are kept for each instance. */
    private readonly keptAutomatic: number,
  ) {}

  get(snapshotId: string): Manifest {
    return required(this.journal.read.findSnapshot(snapshotId), `the snapshot ${snapshotId}`);
  }

  listOf(instanceId: string): Snapshot[] {
    return this.journal.read.snapshots(instanceId).map(({ snapshot }) => snapshot);
  }

  /** The manifest of the snapshot that the operation is making of its instance. */
  describe(run: Run, kind: SnapshotKind, origin: SnapshotOrigin): Manifest {
    const { arch, cpuClass, cpuFeatures } = this.host;
    const { record, sandbox } = run.target;
    const hasNoHook = !sandbox.bootstrap.preSnapshot?.cmd.length;
    const snapshot = create(SnapshotSchema, {
      snapshotId: run.notes.snapshotId,
      instanceId: run.target.id,
      kind,
      origin,
      cpuClass,
      templateHash: templateHash({ ...sandbox, resources: sandbox.bootResources, arch }),
      runtimeBundleRef: sandbox.bundleRef,
      tier: SnapshotTier.LOCAL,
      createdAt: timestampFromMs(run.clock.now()),
      preSnapshotHook: hasNoHook ? create(HookOutcomeSchema) : run.notes.preSnapshotHook,
    });
    return manifestOf(record, snapshot, cpuFeatures);
  }

  /** Stores the manifest of a snapshot whose files are durable, together with the end of the step. */
  async insert(run: Run, manifest: Manifest, isListed = true): Promise<void> {
    const { allocatedBytes, apparentBytes } = await this.files.size(manifest.snapshot.snapshotId);
    const sizes = { sizeBytes: allocatedBytes, apparentSizeBytes: apparentBytes, compacted: false };
    run.store((tx) => tx.putSnapshot(amended(manifest, sizes), isListed));
  }

  /** Takes a snapshot off its instance's list. It goes unless something else refers to it. */
  unlist(run: Run, tx: Transaction, snapshotId: string): void {
    tx.unlistSnapshot(snapshotId);
    this.release(run, tx, snapshotId, LIST);
  }

  /** Ends the operation's own reference to a snapshot, and these. The files go with the last one. */
  release(run: Run, tx: Transaction, snapshotId: string, ...references: string[]): void {
    if (!snapshotId) return;
    deleteIfLast(tx, snapshotId, byOperation(run.operation.opId), ...references);
    run.afterwards.push(() => this.#removeUnlessStored(snapshotId));
  }

  /** For when the disk moves on, which makes the memory that went with it useless. */
  dropPause(run: Run, tx: Transaction): void {
    const record = tx.edit(run.target.id);
    if (record.pauseSnapshotId) this.unlist(run, tx, record.pauseSnapshotId);
    record.pauseSnapshotId = "";
  }

  /** Makes room for one more automatic snapshot. The one that is being resumed is spared. */
  pruneAutomatic(
    run: Run,
    tx: Transaction,
    sparedId: string,
    origins = SET_ASIDE,
    kept = this.keptAutomatic,
  ): void {
    const automatic = this.listOf(run.target.id).filter(({ origin }) => origins.includes(origin));
    const excess = Math.max(0, automatic.length + 1 - kept);
    const oldestFirst = automatic.filter(({ snapshotId }) => snapshotId !== sparedId);
    for (const { snapshotId } of oldestFirst.slice(0, excess)) this.unlist(run, tx, snapshotId);
  }

  /** Deletes a listed snapshot. Its files go first, so that one that will not go stays listed. */
  async delete(run: Run, snapshotId: string): Promise<void> {
    if (!hasOtherReferences(this.journal.read, snapshotId, LIST))
      await this.files.remove(snapshotId);
    run.store((tx) => this.unlist(run, tx, snapshotId));
  }

  /** Removes the files that the operation wrote for snapshots that have no manifest. */
  async removeLeftovers({ notes }: Run): Promise<void> {
    for (const snapshotId of [notes.snapshotId, notes.workingCopyId]) {
      if (snapshotId) await this.#removeUnlessStored(snapshotId);
    }
  }

  /** A record or a manifest has an instance's secrets, so no trace of a deleted one may stay on disk. */
  eraseAfterwards(run: Run): void {
    run.afterwards.push(() => this.journal.eraseDeleted());
  }

  async #removeUnlessStored(snapshotId: string): Promise<void> {
    if (!this.journal.read.findSnapshot(snapshotId)) await this.files.remove(snapshotId);
  }
}

export type SnapshotFiles = Pick<SnapshotStore, keyof SnapshotStore>;
