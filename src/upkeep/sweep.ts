import type { Logger } from "pino";
import { messageOf } from "../core/errors.js";
import { isUlid } from "../core/ids.js";
import { RESTING_STATES } from "../core/states.js";
import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import type { Standbys } from "../instances/standbys.js";
import type { Engine } from "../instances/verb.js";
import type { Journal } from "../journal/journal.js";
import { deleteIfLast } from "../journal/snapshot-references.js";
import type { Transaction } from "../journal/transaction.js";
import type { Holding, Runtime } from "../runtimes/runtime.js";
import type { SnapshotStore } from "../snapshots/snapshot-store.js";
import { isAccountedFor, keepStray } from "./strays.js";

interface Needs {
  journal: Journal;
  engine: Engine;
  sandboxes: Sandboxes;
  standbys: Standbys;
  snapshots: Pick<SnapshotStore, "list" | "remove">;
  log: Logger;
}

/**
 * Removes what the journal does not account for. The journal is written before anything is made, so
 * listing first and reading it afterwards cannot mistake something new for an orphan. What cannot be
 * listed or read is left alone, and does not shield the rest.
 */
export async function sweep(needs: Needs): Promise<void> {
  const { journal, sandboxes, snapshots, log } = needs;
  const attempt = <T>(work: Promise<T>, subject: string) =>
    work.catch((error) => log.warn({ subject, error: messageOf(error) }, "sweep failed"));

  for (const runtime of sandboxes.runtimes) {
    const holdings = (await attempt(runtime.list(), runtime.name)) ?? [];
    // Most of a large node is paused and in order, and none of that is looked at singly.
    const unowned = new Set(journal.read.withoutLiveInstance(holdings.map((it) => it.instanceId)));
    for (const holding of holdings.filter((it) => it.hasSandbox || unowned.has(it.instanceId))) {
      await attempt(sweepHolding(needs, runtime, holding), holding.instanceId);
    }
    if (runtime.tidy) await attempt(runtime.tidy(), runtime.name);
  }
  await attempt(journal.commit(deleteUnreferenced), "manifests");
  const folders = (await attempt(snapshots.list(), "snapshots")) ?? [];
  for (const snapshotId of journal.read.withoutSnapshot(folders)) {
    await attempt(sweepSnapshot(needs, snapshotId), snapshotId);
  }
}

async function sweepHolding(
  { journal, engine, sandboxes, standbys, log }: Needs,
  runtime: Runtime,
  holding: Holding,
) {
  const { instanceId, hasSandbox } = holding;
  if (!isUlid(instanceId)) return;
  const state = journal.read.findInstance(instanceId)?.instance.state;
  if (state === undefined) await keepStray(journal, "disk of instance", instanceId);
  const isGone = state === InstanceState.DESTROYED;
  const isIdle = state === undefined || RESTING_STATES.includes(state);
  if (!isGone && !(hasSandbox && isIdle)) return;
  await engine.unlessBusy(instanceId, async () => {
    // The instance may have moved on while the stray was noted.
    if (journal.read.findInstance(instanceId)?.instance.state !== state) return;
    if (standbys.of(instanceId)) return;
    await sandboxes.end(runtime, instanceId, isGone ? "destroy" : "release");
    log.info({ instanceId, runtime: runtime.name }, "removed an orphan");
  });
}

async function sweepSnapshot(
  { journal, snapshots, log }: Needs,
  snapshotId: string,
): Promise<void> {
  if (!isUlid(snapshotId) || isAccountedFor(journal.read, snapshotId)) return;
  if (journal.read.strayIds().includes(snapshotId)) return;
  await snapshots.remove(snapshotId);
  log.info({ snapshotId }, "removed an orphan");
}

/** An operation that was cancelled, or could not be undone, may have held the last reference. */
function deleteUnreferenced(tx: Transaction): void {
  if (tx.read.damagedRows.size > 0) return;
  for (const snapshotId of tx.read.unnamedSnapshotIds()) deleteIfLast(tx, snapshotId);
}
