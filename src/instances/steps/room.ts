// The copies that operations make, each within a claim on the node's disk.

import { existsSync } from "node:fs";
import { expandedBytes } from "../../snapshots/pages/expand.js";
import { type Part, RECIPE } from "../../snapshots/snapshot-store.js";
import type { Run } from "../run.js";
import { sandboxOf } from "../sandboxes.js";

/** Runs work that copies the instance's disk, and its memory if it has a sandbox. */
export function withRoomForCopy(run: Run, work: () => Promise<void>): Promise<void> {
  const measure = () => run.runtimeSnapshots.bytesToCopy(sandboxOf(run.record));
  return run.services.capacity.room.claim("the snapshot", measure, work);
}

/** Gives one snapshot a copy of another's disk. */
export function copySnapshotDisk(run: Run, fromId: string, toId: string): Promise<void> {
  const { snapshots, capacity } = run.services;
  const measure = async () => {
    const { allocatedBytes } = await snapshots.size(fromId, "disk");
    return Number(allocatedBytes) + sizeOnceExpanded(await recipesOf(run, fromId, "disk"));
  };
  const copy = () => snapshots.copy(fromId, toId, "disk", run.signal);
  return capacity.room.claim("a copy of the snapshot's disk", measure, copy);
}

/** Brings a snapshot's memory back from the page store, if it is there. */
export function expandMemory(run: Run, snapshotId: string): Promise<void> {
  const { snapshots, capacity } = run.services;
  const measure = async () => {
    const recipes = await recipesOf(run, snapshotId, "memory");
    // A file that is there already is either kept, or needs no room but that of the one it replaces.
    return sizeOnceExpanded(recipes.filter((path) => !existsSync(path.slice(0, -RECIPE.length))));
  };
  const expand = () => snapshots.expand(snapshotId, run.signal);
  return capacity.room.claim("the snapshot's memory", measure, expand);
}

function recipesOf(run: Run, snapshotId: string, part: Part): Promise<string[]> {
  return run.services.snapshots.recipesOf(snapshotId, [part]);
}

function sizeOnceExpanded(recipes: string[]): number {
  try {
    return recipes.reduce((sum, path) => sum + expandedBytes(path), 0);
  } catch {
    // The expansion itself says what is wrong with a recipe.
    return 0;
  }
}
