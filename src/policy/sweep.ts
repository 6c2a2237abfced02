import { messageOf } from "../core/errors.js";
import { isUlid } from "../core/ids.js";
import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Holding, Runtime } from "../runtimes/runtime.js";
import type { Context } from "./repeat.js";

/** The states in which an instance has a disk and no sandbox. */
const AT_REST = [InstanceState.CREATED, InstanceState.PAUSED, InstanceState.STOPPED];

/**
 * Removes what the journal does not account for. The journal is written before anything is made, so
 * listing first and reading it afterwards cannot mistake something new for an orphan. What cannot be
 * listed or read is left alone, and does not shield the rest.
 */
export async function sweep(context: Context): Promise<void> {
  const { sandboxes, snapshots, log } = context.services;
  const attempt = <T>(work: Promise<T>, subject: string) =>
    work.catch((error) => log.warn({ subject, error: messageOf(error) }, "sweep failed"));

  for (const runtime of sandboxes.runtimes) {
    for (const holding of (await attempt(runtime.list(), runtime.name)) ?? []) {
      await attempt(sweepHolding(context, runtime, holding), holding.instanceId);
    }
  }
  for (const snapshotId of (await attempt(snapshots.list(), "snapshots")) ?? []) {
    await attempt(sweepSnapshot(context, snapshotId), snapshotId);
  }
}

async function sweepHolding({ services, engine }: Context, runtime: Runtime, holding: Holding) {
  const { instanceId, hasSandbox } = holding;
  if (!isUlid(instanceId)) return;
  const state = services.journal.read.findInstance(instanceId)?.instance.state;
  const isGone = state === undefined || state === InstanceState.DESTROYED;
  if (!isGone && !(hasSandbox && AT_REST.includes(state))) return;
  await engine.unlessBusy(instanceId, async () => {
    await (isGone ? runtime.destroy(instanceId) : runtime.release(instanceId));
    services.log.info({ instanceId, runtime: runtime.name }, "removed an orphan");
  });
}

async function sweepSnapshot({ services }: Context, snapshotId: string): Promise<void> {
  const { journal, snapshots, log } = services;
  if (!isUlid(snapshotId) || journal.read.findSnapshot(snapshotId)) return;
  const isBeingMade = journal.read
    .openOperations()
    .some(({ notes }) => [notes.snapshotId, notes.workingCopyId].includes(snapshotId));
  // The second look catches an operation that ended since the first. A damaged row may be the maker.
  if (isBeingMade || journal.read.findSnapshot(snapshotId) || journal.read.damagedRows.size > 0)
    return;
  await snapshots.remove(snapshotId);
  log.info({ snapshotId }, "removed an orphan");
}
