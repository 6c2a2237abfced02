import pLimit from "p-limit";
import { type Background, SECOND_MS } from "../core/background.js";
import { messageOf } from "../core/errors.js";
import { hasEnded } from "../core/states.js";
import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { allInstanceIds, type TidyingNeeds, tidyDisk } from "../instances/tidying.js";
import { idOf } from "../journal/records.js";

const MINUTE_MS = 60 * SECOND_MS;
const HOUR_MS = 60 * MINUTE_MS;
/** One long merge does not hold up the short ones of other instances. */
const AT_ONCE = 2;
/** The operations after which a chain may be long, or have layers that nothing else needs. */
const OCCASIONS = ["checkpoint", "create_snapshot", "capture", "delete_snapshot", "resume", "stop"];
/** The work waits this long, so that it does not slow a wake or the fork that a capture is for. */
const DELAY_MS = 2 * SECOND_MS;

/** Keeps the instances' chains of layers short, and gives the host back what their guests have deleted. */
export function tidyDisks(needs: TidyingNeeds, background: Background): void {
  const { journal } = needs;
  const { signal } = background;
  const inTurn = pLimit(AT_ONCE);
  /** The instances that wait or are being worked on, and whether they have become due again. */
  const due = new Map<string, boolean>();
  /** A failure is tried again and again, and reported once. */
  const failing = new Set<string>();

  async function tidy(instanceId: string): Promise<void> {
    try {
      await tidyDisk(needs, instanceId, "most", signal);
      failing.delete(instanceId);
    } catch (error) {
      if (signal.aborted || failing.has(instanceId)) return;
      failing.add(instanceId);
      const message = `the disk's layers were not merged: ${messageOf(error)}`;
      await journal.degrade(instanceId, message).catch(() => failing.delete(instanceId));
    }
  }

  async function tidyAfter(delayMs: number, instanceId: string): Promise<void> {
    const isUnderWay = due.has(instanceId);
    due.set(instanceId, true);
    if (isUnderWay) return;
    while (due.get(instanceId) && !signal.aborted) {
      await background.sleep(delayMs);
      due.set(instanceId, false);
      if (!signal.aborted) await inTurn(tidy, instanceId);
    }
    due.delete(instanceId);
  }

  function repeat(gapMs: number, instanceIds: () => string[]): void {
    void background.sleep(gapMs).then(() =>
      background.repeat("disks", gapMs, async () => {
        for (const instanceId of instanceIds()) await tidyAfter(0, instanceId);
      }),
    );
  }

  journal.on("operation", (operation) => {
    const { kind, instanceId } = operation;
    if (hasEnded(operation) && OCCASIONS.includes(kind)) void tidyAfter(DELAY_MS, instanceId);
  });
  repeat(MINUTE_MS, () => Array.from(journal.read.scanInstances([InstanceState.RUNNING]), idOf));
  // The last other user of a resting instance's layer may have been a fork, or a template.
  repeat(HOUR_MS, () => allInstanceIds(journal.read));
}
