import { createReadStream } from "node:fs";
import { stat } from "node:fs/promises";
import { join } from "node:path";
import { crc32 } from "node:zlib";
import { create, fromJsonString, toJsonString } from "@bufbuild/protobuf";
import { messageOf } from "../core/errors.js";
import {
  type SnapshotFile,
  SnapshotFileSchema,
  type SnapshotManifest,
  SnapshotManifestSchema,
} from "../gen/barista/journal/v1/journal_pb.js";
import type { Snapshot } from "../gen/barista/node/v1alpha1/node_pb.js";
import { namesIn, readIfPresent, syncPath, unlessMissing, writeDurably } from "../host/files.js";
import { Damage } from "./pages/framing.js";

const FORMAT = 1;
export const MANIFEST = "manifest.json";

/** A quick check reads only the files that were written to since the seal. */
export type Depth = "quick" | "thorough";

/** Makes the folder's files durable, and then a manifest that vouches for them. */
export async function writeManifest(
  folder: string,
  snapshot: Snapshot,
  needsChecksum: (name: string) => boolean,
) {
  const describing = (await namesIn(folder)).map(async (name) => {
    const path = join(folder, name);
    // The checksum is read from the page cache while the disk writes, so it adds little time.
    const [sum] = await Promise.all([
      needsChecksum(name) ? checksum(path) : undefined,
      syncPath(path),
    ]);
    const { size, mtimeNs } = await stat(path, { bigint: true });
    return create(SnapshotFileSchema, { name, sizeBytes: size, crc32: sum, modifiedNs: mtimeNs });
  });
  const files = await Promise.all(describing);
  const manifest = create(SnapshotManifestSchema, { format: FORMAT, snapshot, files });
  const text = toJsonString(SnapshotManifestSchema, manifest, { prettySpaces: 2 });
  await writeDurably(join(folder, MANIFEST), text);
}

/** The files that the folder's manifest vouches for. */
export async function filesIn(folder: string): Promise<SnapshotFile[]> {
  const text = await readIfPresent(join(folder, MANIFEST));
  if (text === undefined) throw new Damage(`${MANIFEST} is missing`);
  let manifest: SnapshotManifest;
  try {
    manifest = fromJsonString(SnapshotManifestSchema, text, { ignoreUnknownFields: true });
  } catch (error) {
    throw new Damage(`${MANIFEST} cannot be read (${messageOf(error)})`);
  }
  if (manifest.format === FORMAT) return manifest.files;
  throw new Damage(`${MANIFEST} has the unknown format ${manifest.format}`);
}

/** Throws Damage if the file is not as its manifest says. */
export async function checkFile(file: SnapshotFile, folder: string, depth: Depth): Promise<void> {
  const path = join(folder, file.name);
  const found = await unlessMissing(stat(path, { bigint: true }));
  if (!found) throw new Damage(`${file.name} is missing`);
  if (found.size !== file.sizeBytes) {
    throw new Damage(`${file.name} has ${found.size} of ${file.sizeBytes} bytes`);
  }
  if (file.crc32 === undefined || (depth === "quick" && found.mtimeNs === file.modifiedNs)) return;
  if ((await checksum(path)) !== file.crc32) {
    throw new Damage(`${file.name} does not match its checksum`);
  }
}

async function checksum(path: string): Promise<number> {
  let sum = 0;
  for await (const chunk of createReadStream(path, { highWaterMark: 1 << 20 })) {
    sum = crc32(chunk, sum);
  }
  return sum;
}
