import { mkdir, mkdtemp } from "node:fs/promises";
import { join } from "node:path";
import type { Bucket } from "../bucket/bucket.js";
import type { BundleStore } from "../bundles/index.js";
import { remove } from "../host/files.js";
import type { Room } from "../host/room.js";
import type { ImageStore } from "../images/image-store.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import type { SnapshotFiles } from "../instances/snapshot-catalog.js";
import type { Journal } from "../journal/journal.js";
import type { VolumeStore } from "../volumes/volume-store.js";

/** The two ends of every transfer. */
export interface Stores {
  bucket: Bucket;
  journal: Journal;
  sandboxes: Sandboxes;
  snapshots: SnapshotFiles;
  images: ImageStore;
  bundles: BundleStore;
  volumes: VolumeStore;
  room: Room;
  /** A folder in the data directory, which the node empties when it starts. */
  scratchDir: string;
}

/** Lends work an empty folder. */
export async function withScratch<T>(
  { scratchDir }: Stores,
  work: (folder: string) => Promise<T>,
): Promise<T> {
  await mkdir(scratchDir, { recursive: true, mode: 0o700 });
  const folder = await mkdtemp(join(scratchDir, "transfer-"));
  return work(folder).finally(() => remove(folder));
}

/** Removes the subject's heads that come before this one, or all of them, and the journal's copy. */
export async function removeHeads(
  { bucket, journal }: Stores,
  subject: string,
  before: string | undefined,
  signal: AbortSignal,
): Promise<void> {
  // It throws unless this node may still write to the bucket.
  await bucket.generation(signal);
  await bucket.removeHeads(subject, before, signal);
  await journal.commit((tx) => tx.heads.delete(subject));
  await journal.eraseDeleted();
}
