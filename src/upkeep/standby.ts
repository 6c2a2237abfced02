// Ends the frozen sandboxes that are no longer worth keeping. Their instances then wake from disk.
import { type Background, SECOND_MS } from "../core/background.js";
import { messageOf } from "../core/errors.js";
import { isWaking } from "../core/states.js";
import { EventType, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Capacity } from "../instances/admission/capacity.js";
import { type Sandboxes, sandboxOf } from "../instances/sandboxes.js";
import type { Standbys } from "../instances/standbys.js";
import type { Engine } from "../instances/verb.js";
import type { Journal } from "../journal/journal.js";
import type { SnapshotStore } from "../snapshots/snapshot-store.js";

/** A wake looks for itself, so this only frees what a broken sandbox holds. */
const INSPECTION_GAP_MS = 5 * SECOND_MS;

interface Needs {
  journal: Journal;
  engine: Engine;
  sandboxes: Sandboxes;
  standbys: Standbys;
  capacity: Capacity;
  snapshots: Pick<SnapshotStore, "folder">;
}

/** Ends the sandboxes of paused instances that an earlier node left, and then watches over new ones. */
export async function watchStandbys(needs: Needs, background: Background): Promise<void> {
  const { journal, standbys, capacity } = needs;
  const { clock, log } = background;
  const warn = (error: unknown) => log.warn({ error: messageOf(error) }, "a standby did not end");

  async function makeRoom(): Promise<void> {
    for (const id of standbys.ids()) {
      if (!capacity.wantsStandbyDropped()) return;
      await standbys.drop(id);
    }
  }

  await endLeftovers(needs, warn).catch(warn);
  journal.on("event", ({ type, state, instanceId }) => {
    const takesRoom = type === EventType.STATE_CHANGED && isWaking(state);
    if (takesRoom && !standbys.of(instanceId)) makeRoom().catch(warn);
  });
  void background.repeat("standby", SECOND_MS, async () => {
    const isOver = (id: string) => (standbys.of(id)?.untilMs ?? 0) <= clock.now();
    for (const id of standbys.ids()) if (isOver(id)) await standbys.drop(id);
    await makeRoom();
  });
  void background.repeat("frozen sandboxes", INSPECTION_GAP_MS, async () => {
    for (const id of standbys.ids()) await standbys.drop(id, () => isIntact(needs, id));
  });
}

async function isIntact({ journal, sandboxes, snapshots }: Needs, id: string): Promise<boolean> {
  const record = journal.read.instance(id);
  const folder = snapshots.folder(record.pauseSnapshotId, "memory");
  return !!(await sandboxes.runtimeOf(record).standby?.isIntact(sandboxOf(record), folder));
}

/** It does not wait for their ends. They are busy until then, so no other instance gets their addresses. */
async function endLeftovers(needs: Needs, warn: (error: unknown) => void): Promise<void> {
  const { journal, engine, sandboxes, standbys } = needs;
  for (const runtime of sandboxes.runtimes.filter(({ standby }) => standby)) {
    for (const { instanceId } of (await runtime.list()).filter((it) => it.hasSandbox)) {
      const state = journal.read.findInstance(instanceId)?.instance.state;
      // A pause that this node has finished may have a standby already.
      if (state !== InstanceState.PAUSED || standbys.of(instanceId)) continue;
      const end = () => sandboxes.end(runtime, instanceId, "release");
      engine.unlessBusy(instanceId, end).catch(warn);
    }
  }
}
