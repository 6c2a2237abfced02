import { existsSync } from "node:fs";
import { link, mkdir, rename, stat, writeFile } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { allEnded } from "../core/all-ended.js";
import { BaristaError } from "../core/errors.js";
import type { SnapshotFile } from "../gen/barista/journal/v1/journal_pb.js";
import { ErrorReason, type Size, type Snapshot } from "../gen/barista/node/v1alpha1/node_pb.js";
import { namesIn, remove, syncPath, unlessMissing } from "../host/files.js";
import { sizeOf } from "../host/space.js";
import type { SnapshotActivity } from "./activity.js";
import type { Checksums, Depth, Throttle } from "./checksums.js";
import { filesIn, storeChecksums, voidChecksum, writeManifest } from "./manifest.js";
import { Damage } from "./pages/framing.js";
import type { PageStore } from "./pages/page-store.js";
import { markUsed, USED_MARK, unmarkUsed } from "./used-mark.js";

/** Says that a thorough check found damage, so that a quick one looks closely too. */
const DAMAGE_NOTE = "damaged";

/**
 * A file that is in the page store has a recipe beside it, with this ending. A file of memory is
 * then at most a copy that was never synced, so only the node that expanded it believes it.
 */
export const RECIPE = ".recipe";
export const DRAFT = ".draft";

export const PARTS = ["memory", "disk"] as const;
export type Part = (typeof PARTS)[number];

/** The snapshot to which a part's folder belongs. */
export function snapshotIdOf(folder: string): string {
  return basename(dirname(folder));
}

/** A folder for each part of each snapshot: the files that a runtime wrote, and their manifest. */
export class SnapshotStore {
  constructor(
    private readonly dir: string,
    private readonly pages: Pick<PageStore, "run" | "report">,
    private readonly checksums: Checksums,
    private readonly activity: SnapshotActivity,
  ) {}

  folder(snapshotId: string, part: Part): string {
    return join(this.dir, snapshotId, part);
  }

  list(): Promise<string[]> {
    return namesIn(this.dir);
  }

  /** Makes the part's folder, empty. */
  async begin(snapshotId: string, part: Part): Promise<string> {
    const folder = this.folder(snapshotId, part);
    await this.activity.use(snapshotId, () => this.#remove(snapshotId, [part], folder));
    await mkdir(folder, { recursive: true, mode: 0o700 });
    return folder;
  }

  /** Makes the part durable. */
  async seal(snapshot: Snapshot, part: Part): Promise<void> {
    await Promise.all([
      writeManifest(this.folder(snapshot.snapshotId, part), snapshot),
      this.#syncNames(snapshot.snapshotId),
    ]);
  }

  /** Leaves the checksums of sealed memory to the verifier. */
  oweChecksums(snapshotId: string): void {
    this.activity.pendingChecksums.add(snapshotId);
  }

  /** Gives sealed memory its checksums. A disk gets none, being mostly holes. */
  async addChecksums(snapshotId: string): Promise<void> {
    const folder = this.folder(snapshotId, "memory");
    const sums = new Map<string, number>();
    for (const { name, crc32 } of await filesIn(folder)) {
      if (crc32 !== undefined) continue;
      sums.set(name, await this.checksums.take(join(folder, name)));
    }
    await storeChecksums(folder, sums);
  }

  /**
   * For a file of checked memory that a runtime is about to run in place. Loading may change it, and
   * the load may then fail, after which the memory is still good and needs a new checksum.
   */
  allowChanges(snapshotId: string, name: string): Promise<void> {
    return this.activity.use(snapshotId, () => {
      this.activity.pendingChecksums.add(snapshotId);
      return voidChecksum(this.folder(snapshotId, "memory"), name);
    });
  }

  /**
   * Gives another snapshot a durable copy of a sealed part. The two share its files, which are never
   * written to. A disk comes out of the page store first, so that an instance can take it.
   */
  async copy(fromId: string, toId: string, part: Part, signal: AbortSignal): Promise<void> {
    const [from, to] = [this.folder(fromId, part), await this.begin(toId, part)];
    await this.#work(fromId, part, async () => {
      if (part === "disk") await this.#expandDisk(fromId, signal);
      const leftOut = part === "disk" ? [DRAFT, RECIPE] : [DRAFT];
      const names = (await namesIn(from)).filter((it) => !leftOut.some((end) => it.endsWith(end)));
      await allEnded(names.map((name) => link(join(from, name), join(to, name))));
      const { pendingChecksums } = this.activity;
      if (part === "memory" && pendingChecksums.has(fromId)) pendingChecksums.add(toId);
    });
    await Promise.all([syncPath(to), this.#syncNames(toId)]);
  }

  /** Brings the memory's files back from the page store, if they are there, for a restore to read. */
  expand(snapshotId: string, signal: AbortSignal): Promise<void> {
    return this.#work(snapshotId, "memory", async () => {
      const recipes = await this.recipesOf(snapshotId, ["memory"]);
      await allEnded(
        recipes.map(async (recipe) => {
          const path = recipe.slice(0, -RECIPE.length);
          if (await this.checksums.isTrusted(path)) return;
          try {
            await remove(path + DRAFT);
            await this.pages.run("expand", [recipe, path + DRAFT], signal);
            await rename(path + DRAFT, path);
            await this.checksums.trust(path);
          } finally {
            await remove(path + DRAFT);
          }
        }),
      );
    });
  }

  /** The recipe of a file that cannot be read where it is, but only once it has been expanded. */
  async recipeToExpand(snapshotId: string, part: Part, name: string): Promise<string | undefined> {
    const path = join(this.folder(snapshotId, part), name);
    // That puts off a compaction, which would take the file away.
    await this.activity.use(snapshotId, async () => {});
    if (!existsSync(path + RECIPE)) return undefined;
    const isWhole = part === "disk" ? existsSync(path) : await this.checksums.isTrusted(path);
    return isWhole ? undefined : path + RECIPE;
  }

  /** Expands a file outside its snapshot, which stays as small as it is. */
  expandTo(
    snapshotId: string,
    part: Part,
    recipe: string,
    to: string,
    signal: AbortSignal,
  ): Promise<void> {
    return this.#work(
      snapshotId,
      part,
      async () => void (await this.pages.run("expand", [recipe, to], signal)),
    );
  }

  /** Throws SNAPSHOT_INVALIDATED if the part is damaged. A quick check leaves pages to `expand`. */
  async check(snapshotId: string, part: Part, depth: Depth, throttle?: Throttle): Promise<void> {
    const folder = this.folder(snapshotId, part);
    const hasRecipe = async (name: string) => (await namesIn(folder)).includes(name + RECIPE);
    const names = await namesIn(folder);
    const how = names.includes(DAMAGE_NOTE) ? "thorough" : depth;
    try {
      for (const file of await filesIn(folder)) {
        if (!names.includes(file.name + RECIPE)) {
          // A compaction may take the file away at any time, once its recipe is there.
          await this.checksums.check(file, folder, how, throttle).catch(async (error) => {
            if (!(await hasRecipe(file.name))) throw error;
          });
        } else if (how === "thorough") {
          await this.pages.run("verify", [join(folder, file.name + RECIPE)]);
          await this.#checkExpanded(file, folder);
        }
      }
    } catch (error) {
      if (!(error instanceof Damage)) throw error;
      // Without the note the damage is only found later, so a full disk must not hide the verdict.
      const note = `${error.message}\n`;
      if (depth === "thorough") await writeFile(join(folder, DAMAGE_NOTE), note).catch(() => {});
      throw invalidated(snapshotId, part, error);
    }
  }

  markUsed(snapshotId: string): Promise<void> {
    return markUsed(this.folder(snapshotId, "memory"));
  }

  unmarkUsed(snapshotId: string): Promise<void> {
    return unmarkUsed(this.folder(snapshotId, "memory"));
  }

  async isUsed(snapshotId: string): Promise<boolean> {
    return (await namesIn(this.folder(snapshotId, "memory"))).includes(USED_MARK);
  }

  /** The size of one part, of one snapshot, or of them all, outside the page store. */
  size(snapshotId = "", part?: Part): Promise<Size> {
    return sizeOf(join(this.dir, snapshotId, part ?? ""));
  }

  async recipesOf(snapshotId: string, parts: readonly Part[] = PARTS): Promise<string[]> {
    const listing = parts.map(async (part) => {
      const folder = this.folder(snapshotId, part);
      const names = (await namesIn(folder)).filter((name) => name.endsWith(RECIPE));
      return names.map((name) => join(folder, name));
    });
    return (await Promise.all(listing)).flat();
  }

  async removeMemory(snapshotId: string): Promise<void> {
    const folder = this.folder(snapshotId, "memory");
    await this.activity.use(snapshotId, () => this.#remove(snapshotId, ["memory"], folder));
  }

  async remove(snapshotId: string): Promise<void> {
    if (!snapshotId) throw new Error("Invariant broken: a snapshot to remove has no id.");
    const path = join(this.dir, snapshotId);
    await this.activity.use(snapshotId, () => this.#remove(snapshotId, PARTS, path));
    this.activity.lastUseMs.delete(snapshotId);
    this.activity.pendingChecksums.delete(snapshotId);
  }

  /** The files stay in the snapshot, so that its further forks share them. Each is synced before it is named. */
  async #expandDisk(snapshotId: string, signal: AbortSignal): Promise<void> {
    const recipes = await this.recipesOf(snapshotId, ["disk"]);
    const files = recipes.length > 0 ? await filesIn(this.folder(snapshotId, "disk")) : [];
    const expanding = recipes.map(async (recipe) => {
      const path = recipe.slice(0, -RECIPE.length);
      const file = files.find(({ name }) => name === basename(path));
      const isWhole = async (at: string) =>
        !!file && (await unlessMissing(stat(at, { bigint: true })))?.size === file.sizeBytes;
      if (await isWhole(path)) return;
      const draft = path + DRAFT;
      try {
        await remove(draft);
        await this.#linkExpandedTwin(recipe, draft);
        if (!(await isWhole(draft))) {
          await remove(draft);
          await this.pages.run("expand", [recipe, draft], signal);
          await syncPath(draft);
          await this.checksums.trust(draft);
        }
        await rename(draft, path);
      } finally {
        await remove(draft);
      }
    });
    await allEnded(expanding);
  }

  /** Snapshots that shared a layer share its recipe, and one of them may have expanded it already. */
  async #linkExpandedTwin(recipe: string, to: string): Promise<void> {
    const { ino, nlink } = await stat(recipe, { bigint: true });
    if (nlink === 1n) return;
    for (const snapshotId of await this.list()) {
      const twin = join(this.folder(snapshotId, "disk"), basename(recipe));
      if ((await stat(twin, { bigint: true }).catch(() => {}))?.ino !== ino) continue;
      await unlessMissing(link(twin.slice(0, -RECIPE.length), to));
      if (existsSync(to)) return;
    }
  }

  /** An expanded file that fails loses its trust, and so is expanded again before it runs. */
  async #checkExpanded(file: SnapshotFile, folder: string): Promise<void> {
    const path = join(folder, file.name);
    if (!(await this.checksums.isTrusted(path))) return;
    await this.checksums.check(file, folder, "thorough").catch((error) => {
      // A compaction may take the file away at any time.
      if (!existsSync(path)) return;
      if (!(error instanceof Damage)) throw error;
      this.pages.report(`the copy ${path} was damaged, and will be made anew from its pages`);
    });
  }

  async #remove(snapshotId: string, parts: readonly Part[], path: string): Promise<void> {
    if ((await this.recipesOf(snapshotId, parts)).length === 0) return remove(path);
    await this.activity.removeRecipes(() => remove(path));
  }

  #work(snapshotId: string, part: Part, work: () => Promise<void>): Promise<void> {
    return this.activity.use(snapshotId, work).catch((error) => {
      throw error instanceof Damage ? invalidated(snapshotId, part, error) : error;
    });
  }

  async #syncNames(snapshotId: string): Promise<void> {
    await Promise.all([syncPath(join(this.dir, snapshotId)), syncPath(this.dir)]);
  }
}

export function invalidated(snapshotId: string, part: Part, damage: Damage): BaristaError {
  const message = `The ${part} of snapshot ${snapshotId} is damaged: ${damage.message}.`;
  return new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
}
