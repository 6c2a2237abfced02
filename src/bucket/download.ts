import { type FileHandle, mkdir, open } from "node:fs/promises";
import { dirname, join } from "node:path";
import { fromBinary } from "@bufbuild/protobuf";
import pLimit from "p-limit";
import { allEnded } from "../core/all-ended.js";
import {
  type BackupFile,
  type PackUse,
  SegmentSchema,
} from "../gen/barista/journal/v1/bucket_pb.js";
import type { Bucket } from "./bucket.js";
import { PAGE_BYTES } from "./upload.js";

/** For all of a node's downloads together, each of which holds a pack in memory. */
const inTurn = pLimit(8);

/** Writes the files into a folder, with holes for their zeros. They are not synced. */
export async function download(
  bucket: Bucket,
  files: BackupFile[],
  folder: string,
  stop: AbortSignal,
): Promise<void> {
  const failed = new AbortController();
  const signal = AbortSignal.any([stop, failed.signal]);
  const giveUp = (error: unknown) => failed.abort(error);

  async function write({ name, sizeBytes, content, segments }: BackupFile): Promise<void> {
    const path = join(folder, name);
    await mkdir(dirname(path), { recursive: true });
    const file = await open(path, "wx", 0o644);
    try {
      await file.writeFile(content);
      await file.truncate(Number(sizeBytes));
      for (const segment of segments) {
        const { uses } = fromBinary(SegmentSchema, await inTurn(() => bucket.get(segment, signal)));
        const fill = async (use: PackUse) =>
          writeRuns(file, use, await bucket.get(use.pack, signal), signal);
        await Promise.all(uses.map((use) => inTurn(fill, use).catch(giveUp)));
      }
      // The last page may overshoot.
      await file.truncate(Number(sizeBytes));
    } finally {
      await file.close();
    }
  }

  await allEnded(files.map((file) => write(file).catch(giveUp)));
  signal.throwIfAborted();
}

async function writeRuns(
  file: FileHandle,
  { pages, slots, lengths }: PackUse,
  pack: Buffer,
  signal: AbortSignal,
) {
  for (const [run, length] of lengths.entries()) {
    signal.throwIfAborted();
    const [from, to] = [slots, pages].map((it) => (it[run] ?? 0) * PAGE_BYTES);
    const { bytesWritten } = await file.write(pack, from, length * PAGE_BYTES, to);
    if (bytesWritten < length * PAGE_BYTES) throw new Error("The node's disk is full.");
  }
}
