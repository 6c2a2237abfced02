import { EXISTING_STATES } from "../core/states.js";
import type { Extent } from "../disks/merge-plan.js";
import type { Room } from "../host/room.js";
import type { Journal } from "../journal/journal.js";
import type { Queries } from "../journal/queries.js";
import { idOf } from "../journal/records.js";
import type { Sandboxes } from "./sandboxes.js";

export interface TidyingNeeds {
  journal: Journal;
  sandboxes: Sandboxes;
  room: Room;
}

export function allInstanceIds(read: Queries): string[] {
  return Array.from(read.scanInstances(EXISTING_STATES), idOf);
}

/** Merges the layers of an instance's disk where that pays. It needs no operation, and disturbs none. */
export async function tidyDisk(
  { journal, sandboxes, room }: TidyingNeeds,
  instanceId: string,
  extent: Extent,
  signal: AbortSignal,
): Promise<void> {
  const record = journal.read.findInstance(instanceId);
  if (record?.isOffloaded) return;
  const runtime = sandboxes.runtimes.find((it) => it.name === record?.instance.runtime);
  await runtime?.snapshots?.tidyDisk?.(instanceId, { extent, room, signal });
}
