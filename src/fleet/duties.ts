import { type Background, SECOND_MS } from "../core/background.js";
import { messageOf } from "../core/errors.js";
import { ALL_STATES, hasEnded } from "../core/states.js";
import { WorkQueue } from "../core/work-queue.js";
import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { idOf } from "../journal/records.js";
import { WHOLE_NODE } from "../journal/rows.js";
import type { Fleet } from "./fleet.js";
import { noticeKey } from "./registry.js";
import { ROWS_VERSION } from "./row-sync.js";

/** Resolves once the node has ended the sandboxes that others have taken, or has found etcd unreachable. */
export async function startDuties(fleet: Fleet, background: Background): Promise<void> {
  const { nodeId, journal, etcd, members, rowSync, lostAfterSeconds } = fleet.needs;
  const { signal, log } = background;
  const queue = new WorkQueue(background, {
    atOnce: 8,
    delayMs: 0,
    work: (id) => fleet.holdings.settle(id, signal),
    onFirstFailure: (instanceId, error) =>
      log.warn({ instanceId, error: messageOf(error) }, "etcd is behind"),
  });
  journal.on("instance", (record) => queue.add(idOf(record)));
  journal.on("operation", (it) => hasEnded(it) && it.instanceId && queue.add(it.instanceId));
  // An entry that could not name its new head is tried again.
  fleet.needs.backups.uploader.announce = async (id) => {
    queue.add(id);
    // It throws for one that has left, whose heads are no longer this node's to remove.
    if (journal.read.findInstance(id)) await fleet.holdings.publish(id);
  };

  let mustReconcile = true;
  const beat = async () => {
    await members.announce(await fleet.destinations.self());
    if (await members.renew(nodeId)) mustReconcile = true;
  };
  let seen: Record<"notice" | "rows", bigint | undefined> = {
    notice: undefined,
    rows: undefined,
  };
  let lastSyncMs = 0;
  const follow = async () => {
    const [notice, rows] = (await etcd.get([noticeKey(nodeId), ROWS_VERSION])).map(
      (it) => it?.revision,
    );
    if (mustReconcile || notice !== seen.notice) {
      mustReconcile = false;
      const ids = await fleet.holdings.doubtful().catch((error) => {
        mustReconcile = true;
        throw error;
      });
      for (const id of ids) queue.add(id);
      seen = { ...seen, notice };
    }
    // A change here that could not be sent at once has no other occasion.
    if (rows !== seen.rows || background.clock.now() - lastSyncMs > 10 * SECOND_MS) {
      await rowSync.sync(signal);
      [seen, lastSyncMs] = [{ ...seen, rows }, background.clock.now()];
    }
  };

  await beat().catch(() => {});
  const running = journal.read.instances([InstanceState.RUNNING]).map(idOf);
  if (etcd.isReachable)
    await Promise.allSettled(running.map((id) => fleet.holdings.settle(id, signal)));
  const gapMs = Math.min(2 * SECOND_MS, (lostAfterSeconds * SECOND_MS) / 4);
  void background.repeat("etcd", gapMs, beat);
  void background.repeat("the fleet's changes", gapMs, follow);
  void background.repeat("the bucket's owner", gapMs, fleet.needs.checkStart);
  void background.repeat("alarms of lost nodes", 2 * gapMs, () => takeOverdue(fleet, signal));
  // This also forgets the destroyed instances that the journal has pruned.
  void background.repeat("reconciling", 3600 * SECOND_MS, async () => {
    mustReconcile = true;
  });
  for (const record of journal.read.scanInstances(ALL_STATES))
    if (!record.hasLeft) queue.add(idOf(record));
}

/** No request need come for an alarm or a deadline, so somebody has to look. */
async function takeOverdue(fleet: Fleet, signal: AbortSignal): Promise<void> {
  for (const id of await fleet.needs.registry.overdue(fleet.needs.clock.now()))
    await fleet.locate(WHOLE_NODE, id, signal).catch(() => {});
}
