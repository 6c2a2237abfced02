import { existsSync } from "node:fs";
import { link, stat } from "node:fs/promises";
import { dirname, join } from "node:path";
import pLimit from "p-limit";
import type { SnapshotFile } from "../gen/barista/journal/v1/journal_pb.js";
import type { Size } from "../gen/barista/node/v1alpha1/node_pb.js";
import { remove, renameDurably, syncPath, unlessMissing, writeDurably } from "../host/files.js";
import { sizeOf } from "../host/space.js";
import type { SnapshotActivity } from "./activity.js";
import type { Checksums } from "./checksums.js";
import { checkLength, filesIn } from "./manifest.js";
import { Damage } from "./pages/framing.js";
import type { PageStore } from "./pages/page-store.js";
import {
  DRAFT,
  invalidated,
  PARTS,
  type Part,
  RECIPE,
  type SnapshotStore,
} from "./snapshot-store.js";

/** A smaller file would gain nothing. */
const MIN_FILE_BYTES = 256n << 10n;
/** In the background, a pack is not rewritten for the sake of fewer unneeded pages than this. */
const TOLERATED_SHARE = 1 / 8;

/** A file, under its name in one snapshot. */
interface Holder {
  snapshotId: string;
  folder: string;
  file: SnapshotFile;
}

/** Moves snapshots into the page store, and removes the pages that none of them needs. */
export class Compactor {
  /** Pages are unprotected until their recipe is in place, so one thing is done at a time. */
  readonly #inTurn = pLimit(1);

  constructor(
    private readonly snapshots: SnapshotStore,
    private readonly pages: Pick<PageStore, keyof PageStore>,
    private readonly checksums: Checksums,
    private readonly activity: SnapshotActivity,
  ) {}

  /** Has every snapshot looked at, as if it had just been used. */
  async noteAll(): Promise<void> {
    for (const snapshotId of await this.snapshots.list()) this.activity.noteUse(snapshotId);
  }

  /** The snapshots that have not been used since that time, and not been compacted since their use. */
  unusedSince(timeMs: number): string[] {
    return [...this.activity.lastUseMs].flatMap(([id, usedMs]) => (usedMs <= timeMs ? id : []));
  }

  /** While instances wake, the work in the background waits. */
  giveWay(isWaking: boolean): void {
    this.activity.isWaking = isWaking;
    this.pages.giveWay(isWaking);
  }

  /**
   * Replaces the snapshot's files with recipes. It returns false, and the snapshot is as good as
   * before, if that is not idle when its turn comes, or is used meanwhile.
   */
  compact(
    snapshotId: string,
    isIdle: () => boolean,
    stop: AbortSignal,
    parts: readonly Part[] = PARTS,
  ): Promise<boolean> {
    const { activity, snapshots } = this;
    const work = async (used: AbortSignal) => {
      // One that is put off, or fails, is due again as if it had been used.
      activity.noteUse(snapshotId);
      if (!isIdle() || (await snapshots.isUsed(snapshotId))) return false;
      try {
        const signal = AbortSignal.any([used, stop]);
        for (const part of parts) await this.#compactPart(snapshotId, part, signal);
        used.throwIfAborted();
      } catch (error) {
        activity.mayHaveGarbage = true;
        if (used.aborted) return false;
        throw error;
      }
      activity.lastUseMs.delete(snapshotId);
      return true;
    };
    return this.#inTurn(() => activity.untilUsed(snapshotId, work));
  }

  /**
   * Replaces each layer that only compacted and idle snapshots share with one recipe for them all. One
   * that an instance has would stay on the disk anyway. It returns the failures, which stop no other layer.
   */
  compactShared(
    isIdle: (snapshotId: string) => boolean,
    onCompacted: (snapshotId: string) => Promise<unknown>,
    stop: AbortSignal,
  ): Promise<Map<string, unknown>> {
    const { activity, snapshots } = this;
    const isDue = (id: string) => !activity.lastUseMs.has(id) && isIdle(id);
    return this.#inTurn(async () => {
      const failures = new Map<string, unknown>();
      const withDisk = (await snapshots.list()).filter((id) =>
        existsSync(snapshots.folder(id, "disk")),
      );
      for (const holders of await this.#layersOnlyIn(withDisk.filter(isDue))) {
        let recipe: string | undefined;
        for (const holder of holders) {
          const { snapshotId, folder, file } = holder;
          if (stop.aborted || !isDue(snapshotId)) break;
          try {
            await activity.untilUsed(snapshotId, (used) =>
              this.#compactFile(holder, AbortSignal.any([used, stop]), recipe),
            );
          } catch (error) {
            activity.mayHaveGarbage = true;
            // If the recipe is gone, the snapshot that had it was deleted meanwhile.
            if (isDue(snapshotId) && (!recipe || existsSync(recipe)))
              failures.set(snapshotId, error);
            break;
          }
          recipe ??= join(folder, file.name + RECIPE);
          await onCompacted(snapshotId);
        }
      }
      return failures;
    });
  }

  /** Removes unneeded pages, and returns what is wrong with any damaged packs. */
  collect(extent: "all" | "most", signal: AbortSignal): Promise<string[]> {
    const { activity, pages } = this;
    return this.#inTurn(async () => {
      if (!existsSync(pages.dir) || (extent === "most" && !activity.mayHaveGarbage)) return [];
      try {
        const needs = await activity.searchRecipes(async () => {
          activity.mayHaveGarbage = false;
          return pages.run("mark", [await this.#allRecipes()], signal);
        });
        return await pages.run("sweep", [needs, extent === "all" ? 0 : TOLERATED_SHARE], signal);
      } catch (error) {
        activity.mayHaveGarbage = true;
        throw error;
      }
    });
  }

  /** Reads and repairs every pack and recipe, and returns the damage that it found. */
  scrub(signal: AbortSignal): Promise<string[]> {
    return this.#inTurn(async () => {
      if (!existsSync(this.pages.dir)) return [];
      return this.pages.run("scrub", [await this.#allRecipes()], signal);
    });
  }

  /** The listener is told of damage that any other work finds in the page store, and gets past. */
  onDamage(listener: (finding: string) => void): void {
    this.pages.report = listener;
  }

  size(): Promise<Size> {
    return sizeOf(this.pages.dir);
  }

  async #allRecipes(): Promise<string[]> {
    const { snapshots } = this;
    const recipes: string[] = [];
    for (const id of await snapshots.list()) recipes.push(...(await snapshots.recipesOf(id)));
    return recipes;
  }

  /** Whether the pages of a file that was expanded have rotted since. It throws if both are in doubt. */
  async #isLastGoodCopy(path: string, signal: AbortSignal): Promise<boolean> {
    try {
      await this.pages.run("verify", [path + RECIPE], signal);
      return false;
    } catch (error) {
      if (!(error instanceof Damage && (await this.checksums.isTrusted(path)))) throw error;
      this.pages.report(`${error.message}. Its pages in ${path} are stored anew`);
      return true;
    }
  }

  async #compactPart(snapshotId: string, part: Part, signal: AbortSignal): Promise<void> {
    const folder = this.snapshots.folder(snapshotId, part);
    if (!existsSync(folder)) return;
    try {
      for (const file of await filesIn(folder)) {
        if (file.sizeBytes < MIN_FILE_BYTES) continue;
        const found = await unlessMissing(stat(join(folder, file.name), { bigint: true }));
        // A layer that others share is left to `compactShared`.
        if (part === "disk" && found && found.nlink > 1n) continue;
        await this.#compactFile({ snapshotId, folder, file }, signal);
      }
    } catch (error) {
      throw error instanceof Damage ? invalidated(snapshotId, part, error) : error;
    }
  }

  /** The file's pages are not read if `twin` is given, which is the recipe of another of its names. */
  async #compactFile(holder: Holder, signal: AbortSignal, twin?: string): Promise<void> {
    const { activity, pages } = this;
    const { snapshotId, folder, file } = holder;
    const path = join(folder, file.name);
    let recipe: Uint8Array | undefined;
    const isNew = !existsSync(path + RECIPE);
    if (isNew) await checkLength(file, folder);
    if (!twin && (isNew || (existsSync(path) && (await this.#isLastGoodCopy(path, signal))))) {
      recipe = await pages.run("compact", [path, file.crc32], signal);
      await Promise.all([syncPath(pages.dir), syncPath(dirname(pages.dir))]);
    }
    await activity.turns.take(snapshotId, async () => {
      signal.throwIfAborted();
      if (recipe) await writeDurably(path + RECIPE, recipe);
      else if (twin) await linkDurably(twin, path + RECIPE);
      // A node may have died before it synced the recipe's name.
      else if (existsSync(path)) await syncPath(folder);
      await remove(path);
    });
  }

  /** The files of these snapshots' disks that nothing else shares, each with all of its names. */
  async #layersOnlyIn(snapshotIds: string[]): Promise<Holder[][]> {
    const byInode = new Map<bigint, { links: number; holders: Holder[] }>();
    for (const snapshotId of snapshotIds) {
      const folder = this.snapshots.folder(snapshotId, "disk");
      // A snapshot's own compaction reports a manifest or a file that is damaged.
      for (const file of await filesIn(folder).catch(() => [])) {
        if (file.sizeBytes < MIN_FILE_BYTES) continue;
        const found = await unlessMissing(stat(join(folder, file.name), { bigint: true }));
        if (!found) continue;
        const layer = byInode.get(found.ino) ?? { links: Number(found.nlink), holders: [] };
        layer.holders.push({ snapshotId, folder, file });
        byInode.set(found.ino, layer);
      }
    }
    return [...byInode.values()]
      .filter((it) => it.links === it.holders.length)
      .map((it) => it.holders);
  }
}

async function linkDurably(from: string, to: string): Promise<void> {
  await remove(to + DRAFT);
  await link(from, to + DRAFT);
  await renameDurably(to + DRAFT, to);
  // A rename onto another name of the same file leaves both.
  await remove(to + DRAFT);
}
