import type { Clock } from "../core/clock.js";
import type { Journal } from "../journal/journal.js";

const BATCH = 1000;
/** A client may repeat a request for at least this long, however briefly events are kept. */
const MIN_KEY_LIFE_MS = 24 * 3_600_000;

/** Forgets old events, operations and destroyed instances, in batches that hold up no other commit. */
export async function prune(journal: Journal, clock: Clock, retentionMs: number): Promise<void> {
  const eventsBeforeMs = clock.now() - retentionMs;
  const operationsBeforeMs = clock.now() - Math.max(retentionMs, MIN_KEY_LIFE_MS);
  for (let more = true; more; ) {
    more = await journal.commit((tx) => {
      const cursor = tx.read.lastCursorBefore(eventsBeforeMs, BATCH);
      const opIds = tx.read.operationsEndedBefore(operationsBeforeMs, BATCH);
      if (cursor) tx.forgetEvents(cursor);
      tx.forgetOperations(opIds);
      if (opIds.length > 0) tx.forgetDestroyed();
      return !!cursor || opIds.length > 0;
    });
  }
  await journal.eraseDeleted();
}
