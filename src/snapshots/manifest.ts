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

/** Says how the folder differs from its manifest, if it does. */
export async function findDamage(folder: string, depth: Depth): Promise<string | undefined> {
  const text = await readIfPresent(join(folder, MANIFEST));
  if (text === undefined) return `${MANIFEST} is missing`;
  let manifest: SnapshotManifest;
  try {
    manifest = fromJsonString(SnapshotManifestSchema, text, { ignoreUnknownFields: true });
  } catch (error) {
    return `${MANIFEST} cannot be read (${messageOf(error)})`;
  }
  if (manifest.format !== FORMAT) return `${MANIFEST} has the unknown format ${manifest.format}`;
  for (const file of manifest.files) {
    const damage = await damageTo(file, folder, depth);
    if (damage) return `${file.name} ${damage}`;
  }
  return undefined;
}

async function damageTo(file: SnapshotFile, folder: string, depth: Depth) {
  const path = join(folder, file.name);
  const found = await unlessMissing(stat(path, { bigint: true }));
  if (!found) return "is missing";
  if (found.size !== file.sizeBytes) return `has ${found.size} of ${file.sizeBytes} bytes`;
  if (file.crc32 === undefined) return undefined;
  if (depth === "quick" && found.mtimeNs === file.modifiedNs) return undefined;
  return (await checksum(path)) === file.crc32 ? undefined : "does not match its checksum";
}

async function checksum(path: string): Promise<number> {
  let sum = 0;
  for await (const chunk of createReadStream(path, { highWaterMark: 1 << 20 })) {
    sum = crc32(chunk, sum);
  }
  return sum;
}
