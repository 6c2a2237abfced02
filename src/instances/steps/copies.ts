import { existsSync } from "node:fs";
import type { Room } from "../../host/room.js";
import { expandedBytes } from "../../snapshots/pages/expand.js";
import { type Part, RECIPE } from "../../snapshots/snapshot-store.js";
import type { SnapshotFiles } from "../snapshot-catalog.js";
import type { Run } from "../verb.js";

/** The copies that operations make, each within a claim on the node's disk. */
export class Copies {
  constructor(
    private readonly files: SnapshotFiles,
    private readonly room: Room,
  ) {}

  /** Runs work that copies the instance's disk, and its memory if it has a sandbox. */
  withRoom({ target }: Run, work: () => Promise<void>): Promise<void> {
    return this.room.claim(
      "the snapshot",
      () => target.snapshots.bytesToCopy(target.sandbox),
      work,
    );
  }

  /** Gives one snapshot a copy of another's disk, which needs room only for what is in the page store. */
  copyDisk(run: Run, fromId: string, toId: string): Promise<void> {
    return this.room.claim(
      "a copy of the snapshot's disk",
      () => this.#bytesToExpand(fromId, "disk"),
      () => this.files.copy(fromId, toId, "disk", run.signal),
    );
  }

  /** Brings a snapshot's memory back from the page store, if it is there. */
  expandMemory(run: Run, snapshotId: string): Promise<void> {
    return this.room.claim(
      "the snapshot's memory",
      () => this.#bytesToExpand(snapshotId, "memory"),
      () => this.files.expand(snapshotId, run.signal),
    );
  }

  async #bytesToExpand(snapshotId: string, part: Part): Promise<number> {
    const recipes = await this.files.recipesOf(snapshotId, [part]);
    // A file that is there already is either kept, or needs no room but that of the one it replaces.
    return sizeOnceExpanded(recipes.filter((path) => !existsSync(path.slice(0, -RECIPE.length))));
  }
}

export function sizeOnceExpanded(recipes: string[]): number {
  try {
    return recipes.reduce((sum, path) => sum + expandedBytes(path), 0);
  } catch {
    // The expansion itself says what is wrong with a recipe.
    return 0;
  }
}
