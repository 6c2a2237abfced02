import { create } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { Code } from "@connectrpc/connect";
import { BaristaError } from "../core/errors.js";
import { templateHash } from "../core/snapshot-keys.js";
import { SnapshotRecordSchema } from "../gen/barista/journal/v1/journal_pb.js";
import {
  ErrorReason,
  HookOutcomeSchema,
  type Snapshot,
  SnapshotKind,
  SnapshotOrigin,
  SnapshotSchema,
  SnapshotTier,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Queries } from "../journal/queries.js";
import { asSnapshotRecord } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";
import type { Run } from "./run.js";
import { sandboxOf } from "./sandboxes.js";

/** The workload's snapshots are counted apart from these, which a guest must not be able to push out. */
const SET_ASIDE = [SnapshotOrigin.DISPLACED, SnapshotOrigin.REFUSED];

export const hasMemory = (snapshot: Snapshot | undefined): snapshot is Snapshot =>
  snapshot?.kind === SnapshotKind.MEMORY_AND_DISK;

/** The record of the snapshot that the operation is making of its instance. */
export function describeSnapshot(run: Run, kind: SnapshotKind, origin: SnapshotOrigin): Snapshot {
  const { host, clock } = run.services;
  const sandbox = sandboxOf(run.record);
  const hasNoHook = !sandbox.bootstrap.preSnapshot?.cmd.length;
  return create(SnapshotSchema, {
    snapshotId: run.notes.snapshotId,
    instanceId: run.instanceId,
    kind,
    origin,
    cpuClass: host.cpuClass,
    templateHash: templateHash({ ...sandbox, arch: host.arch }),
    runtimeBundleRef: sandbox.bundleRef,
    tier: SnapshotTier.LOCAL,
    createdAt: timestampFromMs(clock.now()),
    preSnapshotHook: hasNoHook ? create(HookOutcomeSchema) : run.notes.preSnapshotHook,
  });
}

/** The snapshot that a request wants to run. */
export function snapshotWithId(read: Queries, snapshotId: string): Snapshot {
  const found = read.findSnapshot(snapshotId);
  if (found) return found.snapshot;
  const message = `There is no snapshot "${snapshotId}". "barista snapshots" lists them.`;
  throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message, { code: Code.NotFound });
}

/** The snapshot that a resume of the instance would go on from. */
export function pauseSnapshotOf({ services, record }: Run): Snapshot | undefined {
  return services.journal.read.findSnapshot(record.pauseSnapshotId)?.snapshot;
}

/** Lists a snapshot whose files are durable, together with the end of the current step. */
export async function listSnapshot(run: Run, described: Snapshot): Promise<void> {
  const { allocatedBytes, apparentBytes } = await run.services.snapshots.size(described.snapshotId);
  const sizes = { sizeBytes: allocatedBytes, apparentSizeBytes: apparentBytes };
  const snapshot = { ...described, ...sizes, compacted: false };
  const record = asSnapshotRecord(create(SnapshotRecordSchema, { snapshot }));
  run.store((tx) => tx.putSnapshot(record));
}

/** Makes room for one more automatic snapshot. The one that is being resumed is spared. */
export function pruneAutomatic(
  run: Run,
  tx: Transaction,
  sparedId: string,
  origins = SET_ASIDE,
): void {
  const automatic = tx.read
    .snapshots(run.instanceId)
    .map(({ snapshot }) => snapshot)
    .filter(({ origin }) => origins.includes(origin));
  const excess = automatic.length + 1 - run.services.keptAutomaticSnapshots;
  const oldestFirst = automatic.filter(({ snapshotId }) => snapshotId !== sparedId);
  for (const { snapshotId } of oldestFirst.slice(0, Math.max(0, excess)))
    discard(run, tx, snapshotId);
}

/** For when the disk moves on, which makes the memory that went with it useless. */
export function dropPauseSnapshot(run: Run, tx: Transaction): void {
  const record = tx.edit(run.instanceId);
  if (record.pauseSnapshotId) discard(run, tx, record.pauseSnapshotId);
  record.pauseSnapshotId = "";
}

/** Removes what the operation wrote for snapshots that the journal does not list. */
export async function removeUnlisted(run: Run): Promise<void> {
  for (const snapshotId of [run.notes.snapshotId, run.notes.workingCopyId]) {
    if (snapshotId) await removeIfUnlisted(run, snapshotId);
  }
}

function discard(run: Run, tx: Transaction, snapshotId: string): void {
  tx.deleteSnapshot(snapshotId);
  run.afterwards.push(() => removeIfUnlisted(run, snapshotId));
}

async function removeIfUnlisted({ services }: Run, snapshotId: string): Promise<void> {
  if (!services.journal.read.findSnapshot(snapshotId)) await services.snapshots.remove(snapshotId);
}
