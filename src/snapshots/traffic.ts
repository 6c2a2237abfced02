import pLimit from "p-limit";
import type { Clock } from "../core/clock.js";
import { Turns } from "../core/turns.js";

/** Keeps the compactor and the operations that use snapshots out of each other's way. */
export class Traffic {
  /** When each snapshot was last used, for those that may have something to compact. */
  readonly lastUseMs = new Map<string, number>();
  /** The folders whose compacted files have been expanded since the node started. */
  readonly expanded = new Set<string>();
  /** Whether the page store may have pages that nothing needs. */
  mayHaveGarbage = true;
  readonly turns = new Turns();
  readonly #recipesStay = pLimit(1);
  readonly #watchers = new Map<string, AbortController>();

  constructor(private readonly clock: Clock) {}

  /** Works on a snapshot's files in its turn, and ends any compaction of them. */
  use<T>(snapshotId: string, work: () => Promise<T>): Promise<T> {
    this.noteUse(snapshotId);
    this.#watchers.get(snapshotId)?.abort(new Error("The snapshot is in use."));
    return this.turns.take(snapshotId, work);
  }

  noteUse(snapshotId: string): void {
    this.lastUseMs.set(snapshotId, this.clock.now());
  }

  removeRecipes(removal: () => Promise<void>): Promise<void> {
    return this.#recipesStay(removal).finally(() => {
      this.mayHaveGarbage = true;
    });
  }

  /**
   * Runs a search for recipes while none is removed. A copy that is made meanwhile may be missed,
   * but then its original is found.
   */
  searchRecipes<T>(search: () => Promise<T>): Promise<T> {
    return this.#recipesStay(search);
  }

  /** Runs work with a signal that aborts at the snapshot's next use. */
  async untilUsed<T>(snapshotId: string, work: (signal: AbortSignal) => Promise<T>): Promise<T> {
    const watcher = new AbortController();
    this.#watchers.set(snapshotId, watcher);
    return work(watcher.signal).finally(() => this.#watchers.delete(snapshotId));
  }
}
