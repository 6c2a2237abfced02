import { messageOf } from "../core/errors.js";
import { isUlid } from "../core/ids.js";
import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Holding, Runtime } from "../runtimes/runtime.js";
import type { Context } from "./repeat.js";
import { isAccountedFor, keepStray } from "./strays.js";

/** The states in which an instance has a disk and no sandbox. */
const AT_REST = [InstanceState.CREATED, InstanceState.PAUSED, InstanceState.STOPPED];

/**
 * Removes what the journal does not account for. The journal is written before anything is made, so
 * listing first and reading it afterwards cannot mistake something new for an orphan. What cannot be
 * listed or read is left alone, and does not shield the rest.
 */
export async function sweep(context: Context): Promise<void> {
  const { journal, sandboxes, snapshots, log } = context.services;
  const attempt = <T>(work: Promise<T>, subject: string) =>
    work.catch((error) => log.warn({ subject, error: messageOf(error) }, "sweep failed"));

  for (const runtime of sandboxes.runtimes) {
    const holdings = (await attempt(runtime.list(), runtime.name)) ?? [];
    // Most of a large node is paused and in order, and none of that is looked at singly.
    const unowned = new Set(journal.read.withoutLiveInstance(holdings.map((it) => it.instanceId)));
    for (const holding of holdings.filter((it) => it.hasSandbox || unowned.has(it.instanceId))) {
      await attempt(sweepHolding(context, runtime, holding), holding.instanceId);
    }
    if (runtime.tidy) await attempt(runtime.tidy(), runtime.name);
  }
  const folders = (await attempt(snapshots.list(), "snapshots")) ?? [];
  for (const snapshotId of journal.read.withoutSnapshot(folders)) {
    await attempt(sweepSnapshot(context, snapshotId), snapshotId);
  }
}

async function sweepHolding({ services, engine }: Context, runtime: Runtime, holding: Holding) {
  const { instanceId, hasSandbox } = holding;
  if (!isUlid(instanceId)) return;
  const state = services.journal.read.findInstance(instanceId)?.instance.state;
  if (state === undefined) await keepStray(services, "disk of instance", instanceId);
  const isGone = state === InstanceState.DESTROYED;
  const isIdle = state === undefined || AT_REST.includes(state);
  if (!isGone && !(hasSandbox && isIdle)) return;
  await engine.unlessBusy(instanceId, async () => {
    // The instance may have moved on while the stray was noted.
    if (services.journal.read.findInstance(instanceId)?.instance.state !== state) return;
    await (isGone ? runtime.destroy(instanceId) : runtime.release(instanceId));
    services.log.info({ instanceId, runtime: runtime.name }, "removed an orphan");
  });
}

async function sweepSnapshot({ services }: Context, snapshotId: string): Promise<void> {
  const { journal, snapshots, log } = services;
  if (!isUlid(snapshotId) || isAccountedFor(journal.read, snapshotId)) return;
  if (journal.read.strayIds().includes(snapshotId)) return;
  await snapshots.remove(snapshotId);
  log.info({ snapshotId }, "removed an orphan");
}
