import { messageOf } from "../core/errors.js";
import { hasEnded } from "../core/states.js";
import { collectPages, compactSnapshot, inPageStore } from "../instances/compaction.js";
import { fork, resume } from "../instances/verbs/index.js";
import { type Context, degrade, repeat } from "./repeat.js";

const MAX_GAP_MS = 60_000;
const WAKES = [resume.kind, fork.kind];

/** Has the page store's chores wait while any instance wakes. */
export function giveWayToWakes({ services: { journal, compactor } }: Context): void {
  const waking = new Set<string>();
  journal.on("operation", (operation) => {
    if (!WAKES.includes(operation.kind)) return;
    if (hasEnded(operation)) waking.delete(operation.opId);
    else waking.add(operation.opId);
    compactor.giveWay(waking.size > 0);
  });
}

/** Compacts each snapshot that has not been used for that long, and collects the page store as often. */
export async function compactUnused(context: Context, afterMs: number): Promise<void> {
  const { services, signal } = context;
  const { compactor, clock } = services;
  /** A failure is tried again and again, and reported once. */
  const reported = new Set<string>();
  async function report(subject: string, message: string): Promise<void> {
    if (reported.has(subject) || signal.aborted) return;
    reported.add(subject);
    const instanceId = services.journal.read.findSnapshot(subject)?.snapshot.instanceId;
    await degrade(services, instanceId ?? "", message);
  }

  await compactor.noteAll().catch(() => {});
  await clock.sleep(afterMs, signal).catch(() => {});
  void repeat(context, "page collection", afterMs, async () => {
    for (const damage of await collectPages(services, "most", signal)) {
      await report(damage, `SNAPSHOT_INVALIDATED: ${inPageStore(damage)}`);
    }
  });
  await repeat(context, "compaction", Math.min(afterMs, MAX_GAP_MS), async () => {
    for (const id of compactor.unusedSince(clock.now() - afterMs)) {
      if (signal.aborted) return;
      await compactSnapshot(services, id, signal).catch((error) =>
        report(id, `snapshot ${id} was not compacted: ${messageOf(error)}`),
      );
    }
  });
}
