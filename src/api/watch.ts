import { once } from "node:events";
import { BaristaError, invalid } from "../core/errors.js";
import { ErrorReason, type Event } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../journal/journal.js";

const EVENT_PAGE = 256;
const MAX_CURSOR = 2n ** 63n - 1n;

/**
 * The events after a cursor, without end. They are always read from the journal, so a slow reader
 * costs no memory and misses nothing.
 */
export async function* watchEvents(
  journal: Journal,
  after: bigint,
  instanceId: string,
  signal: AbortSignal,
): AsyncGenerator<Event> {
  let cursor = after;
  for (;;) {
    const newest = journal.read.lastCursor();
    const page = journal.read.eventsAfter(cursor, instanceId, EVENT_PAGE);
    checkCursor(journal, cursor);
    cursor = page.at(-1)?.cursor ?? cursor;
    // A watch of a quiet instance keeps up with the node's cursor, or pruning would overtake it.
    if (page.length < EVENT_PAGE && cursor < newest) cursor = newest;
    if (page.length === 0) await once(journal, "event", { signal });
    yield* page;
  }
}

export function checkCursor(journal: Journal, cursor: bigint): void {
  if (cursor > MAX_CURSOR)
    throw invalid(`There is no cursor ${cursor}. Give one from an event, or 0.`);
  const floor = journal.read.eventFloor();
  if (cursor >= floor) return;
  throw new BaristaError(
    ErrorReason.CURSOR_TOO_OLD,
    `The events from cursor ${cursor} to ${floor} have been pruned. List the instances again, and watch from cursor ${floor}, or from 0 for now.`,
  );
}
