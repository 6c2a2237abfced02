import pLimit from "p-limit";
import type { Clock } from "../core/clock.js";
import { Turns } from "../core/turns.js";

/** Keeps the work in the background and the operations that use snapshots out of each other's way. */
export class SnapshotActivity {
  /** When each snapshot was last used, for those that may have something to compact. */
  readonly lastUseMs = new Map<string, number>();
  /** The snapshots whose memory has been left without a checksum since the node started. */
  readonly pendingChecksums = new Set<string>();
  /** Whether any instance is being woken. */
  isWaking = false;
  /** Whether the page store may have pages that nothing needs. */
  mayHaveGarbage = true;
  readonly turns = new Turns();
  readonly #recipeLock = pLimit(1);
  readonly #watchers = new Map<AbortController, string>();

  constructor(private readonly clock: Clock) {}

  /** Works on a snapshot's files in its turn, and ends any work on them in the background. */
  use<T>(snapshotId: string, work: () => Promise<T>): Promise<T> {
    this.noteUse(snapshotId);
    for (const [watcher, watched] of this.#watchers) {
      if (watched === snapshotId) watcher.abort(new Error("The snapshot is in use."));
    }
    return this.turns.take(snapshotId, work);
  }

  noteUse(snapshotId: string): void {
    this.lastUseMs.set(snapshotId, this.clock.now());
  }

  removeRecipes(removal: () => Promise<void>): Promise<void> {
    return this.#recipeLock(removal).finally(() => {
      this.mayHaveGarbage = true;
    });
  }

  /**
   * Runs a search for recipes while none is removed. A copy that is made meanwhile may be missed,
   * but then its original is found.
   */
  searchRecipes<T>(search: () => Promise<T>): Promise<T> {
    return this.#recipeLock(search);
  }

  /** Runs work with a signal that aborts at the snapshot's next use. */
  async untilUsed<T>(snapshotId: string, work: (signal: AbortSignal) => Promise<T>): Promise<T> {
    const watcher = new AbortController();
    this.#watchers.set(watcher, snapshotId);
    return work(watcher.signal).finally(() => this.#watchers.delete(watcher));
  }
}
