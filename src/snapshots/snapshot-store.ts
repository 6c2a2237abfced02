import { link, mkdir, writeFile } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { BaristaError } from "../core/errors.js";
import { ErrorReason, type Size, type Snapshot } from "../gen/barista/node/v1alpha1/node_pb.js";
import { namesIn, readIfPresent, remove, syncPath } from "../host/files.js";
import { copySparse, sizeOf } from "../host/space.js";
import { type Depth, findDamage, writeManifest } from "./manifest.js";

/** A file of this name beside a snapshot's memory says that it has run, and the disk moved on. */
export const USED_MARK = "used";

/** Says durably that the memory in the folder is about to run. A failure leaves no mark. */
export async function markUsed(folder: string): Promise<void> {
  const mark = join(folder, USED_MARK);
  try {
    await writeFile(mark, "");
    await Promise.all([syncPath(mark), syncPath(folder)]);
  } catch (error) {
    await remove(mark);
    throw error;
  }
}

export function alreadyRun(): BaristaError {
  const message = "The memory has already run once, and that sandbox is gone.";
  return new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
}

/** Says that a thorough check found damage, so that a quick one looks closely too. */
const DAMAGE_NOTE = "damaged";

export type Part = "memory" | "disk";

/** The snapshot to which a part's folder belongs. */
export function snapshotIdOf(folder: string): string {
  return basename(dirname(folder));
}

/** A folder for each part of each snapshot: the files that a runtime wrote, and their manifest. */
export class SnapshotStore {
  constructor(private readonly dir: string) {}

  folder(snapshotId: string, part: Part): string {
    return join(this.dir, snapshotId, part);
  }

  list(): Promise<string[]> {
    return namesIn(this.dir);
  }

  /** Makes the part's folder, empty. */
  async begin(snapshotId: string, part: Part): Promise<string> {
    const folder = this.folder(snapshotId, part);
    await remove(folder);
    await mkdir(folder, { recursive: true, mode: 0o700 });
    return folder;
  }

  /** Makes the part durable. A disk gets no checksum, since most of it is holes, nor does `unread`. */
  async seal(snapshot: Snapshot, part: Part, unread?: string): Promise<void> {
    const needsChecksum = (name: string) => part === "memory" && name !== unread;
    await writeManifest(this.folder(snapshot.snapshotId, part), snapshot, needsChecksum);
    await this.#syncNames(snapshot.snapshotId);
  }

  /** Gives another snapshot a durable copy of a sealed part. Shared memory is never written to. */
  async copy(fromId: string, toId: string, part: Part, signal: AbortSignal): Promise<void> {
    const [from, to] = [this.folder(fromId, part), await this.begin(toId, part)];
    for (const name of await namesIn(from)) {
      if (part === "memory") await link(join(from, name), join(to, name));
      else await copySparse(join(from, name), join(to, name), signal);
      await syncPath(join(to, name));
    }
    await Promise.all([syncPath(to), this.#syncNames(toId)]);
  }

  /** Throws SNAPSHOT_INVALIDATED if the part is damaged. */
  async check(snapshotId: string, part: Part, depth: Depth): Promise<void> {
    const folder = this.folder(snapshotId, part);
    const note = join(folder, DAMAGE_NOTE);
    const doubted = (await readIfPresent(note)) !== undefined;
    const damage = await findDamage(folder, doubted ? "thorough" : depth);
    if (!damage) return;
    // Without the note the damage is only found later, so a full disk must not hide the verdict.
    if (depth === "thorough") await writeFile(note, `${damage}\n`).catch(() => {});
    const message = `The ${part} of snapshot ${snapshotId} is damaged: ${damage}.`;
    throw new BaristaError(ErrorReason.SNAPSHOT_INVALIDATED, message);
  }

  async isUsed(snapshotId: string): Promise<boolean> {
    return (await readIfPresent(join(this.folder(snapshotId, "memory"), USED_MARK))) !== undefined;
  }

  /** The size of one snapshot, or of them all. */
  size(snapshotId = ""): Promise<Size> {
    return sizeOf(join(this.dir, snapshotId));
  }

  remove(snapshotId: string): Promise<void> {
    if (!snapshotId) throw new Error("Invariant broken: a snapshot to remove has no id.");
    return remove(join(this.dir, snapshotId));
  }

  async #syncNames(snapshotId: string): Promise<void> {
    await Promise.all([syncPath(join(this.dir, snapshotId)), syncPath(this.dir)]);
  }
}
