// The copies that operations make, each within a claim on the node's disk.
import { existsSync } from "node:fs";
import { vmMemoryMib } from "../../runtimes/limits.js";
import { expandedBytes } from "../../snapshots/pages/expand.js";
import { type Part, RECIPE } from "../../snapshots/snapshot-store.js";
import type { Run } from "../run.js";

/** Runs work that copies the instance's disk, and its memory if it has a sandbox. */
export function withRoomForCopy(run: Run, work: () => Promise<void>): Promise<void> {
  const measure = async () => {
    const { memoryBytes, disk } = await run.runtime.usage(run.instanceId);
    // Memory that is a file may hold far more than the sandbox has touched since its resume.
    const isFile = memoryBytes > 0n && run.runtimeSnapshots.fileInPlace;
    const memory = isFile ? vmMemoryMib(run.record.instance.resources) << 20n : memoryBytes;
    // What the disk has yet to get takes room there, and again in the copy.
    const unwritten = (await run.runtimeSnapshots.unwrittenBytes?.(run.instanceId)) ?? 0;
    const files = (await run.runtimeSnapshots.filesInImage?.(run.instanceId)) ?? 0;
    return Number(memory + (disk?.allocatedBytes ?? 0n)) + 2 * unwritten + files;
  };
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
