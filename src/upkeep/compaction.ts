import type { Background } from "../core/background.js";
import { messageOf } from "../core/errors.js";
import { hasEnded } from "../core/states.js";
import type { CompactionNeeds } from "../instances/compaction.js";
import {
  collectPages,
  compactSharedLayers,
  compactSnapshot,
  inPageStore,
} from "../instances/compaction.js";
import type { Standbys } from "../instances/standbys.js";

const MAX_GAP_MS = 60_000;
const WAKES = ["resume", "fork"];

/** Has the page store's chores wait while any instance wakes. */
export function giveWayToWakes({ journal, compactor }: CompactionNeeds): void {
  const waking = new Set<string>();
  journal.on("operation", (operation) => {
    if (!WAKES.includes(operation.kind)) return;
    if (hasEnded(operation)) waking.delete(operation.opId);
    else waking.add(operation.opId);
    compactor.giveWay(waking.size > 0);
  });
}

/** Compacts each snapshot that has not been used for that long, and collects the page store as often. */
export async function compactUnused(
  needs: CompactionNeeds & { standbys: Standbys },
  background: Background,
  afterMs: number,
): Promise<void> {
  const { journal, compactor, standbys } = needs;
  const { clock, signal } = background;
  /** A failure is tried again and again, and reported once. */
  const reported = new Set<string>();
  async function report(subject: string, message: string): Promise<void> {
    if (reported.has(subject) || signal.aborted) return;
    reported.add(subject);
    const instanceId = journal.read.findSnapshot(subject)?.snapshot.instanceId;
    await journal.degrade(instanceId ?? "", message);
  }

  await compactor.noteAll().catch(() => {});
  await background.sleep(afterMs);
  void background.repeat("page collection", afterMs, async () => {
    for (const damage of await collectPages(needs, "most", signal)) {
      await report(damage, `SNAPSHOT_INVALIDATED: ${inPageStore(damage)}`);
    }
  });
  void background.repeat("compaction of shared layers", afterMs, async () => {
    for (const [id, error] of await compactSharedLayers(needs, "most", signal)) {
      await report(id, `snapshot ${id} was not compacted: ${messageOf(error)}`);
    }
  });
  await background.repeat("compaction", Math.min(afterMs, MAX_GAP_MS), async () => {
    for (const id of compactor.unusedSince(clock.now() - afterMs)) {
      if (signal.aborted) return;
      // A pause in standby is expected to wake soon.
      if (standbys.ids().some((it) => standbys.of(it)?.snapshotId === id)) continue;
      await compactSnapshot(needs, id, "most", signal).catch((error) =>
        report(id, `snapshot ${id} was not compacted: ${messageOf(error)}`),
      );
    }
  });
}
