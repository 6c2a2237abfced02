import { type BigIntStats, existsSync } from "node:fs";
import { stat, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { create, fromJsonString, toJsonString } from "@bufbuild/protobuf";
import { messageOf } from "../core/errors.js";
import {
  type SnapshotFile,
  SnapshotFileSchema,
  type SnapshotPart,
  SnapshotPartSchema,
} from "../gen/barista/journal/v1/journal_pb.js";
import type { Snapshot } from "../gen/barista/node/v1alpha1/node_pb.js";
import {
  namesIn,
  readIfPresent,
  remove,
  syncPath,
  unlessMissing,
  writeDurably,
} from "../host/files.js";
import { Damage } from "./pages/framing.js";

const FORMAT = 1;
export const MANIFEST = "manifest.json";
/** An empty file with this ending says that the file of its name may have changed since its checksum. */
const CHANGED = ".changed";

/** Makes the folder's files durable, and then a manifest that vouches for them. */
export async function writeManifest(folder: string, snapshot: Snapshot): Promise<void> {
  const describing = (await namesIn(folder)).map(async (name) => {
    const path = join(folder, name);
    await syncPath(path);
    const { size } = await stat(path, { bigint: true });
    return create(SnapshotFileSchema, { name, sizeBytes: size });
  });
  const files = await Promise.all(describing);
  await store(folder, create(SnapshotPartSchema, { format: FORMAT, snapshot, files }));
}

/** Adds these checksums to the manifest, by the names of their files. */
export async function storeChecksums(folder: string, sums: Map<string, number>): Promise<void> {
  const manifest = await readManifest(folder);
  for (const file of manifest.files) file.crc32 = sums.get(file.name) ?? file.crc32;
  await store(folder, manifest);
  for (const name of sums.keys()) await remove(join(folder, name + CHANGED));
}

/**
 * Voids a file's checksum until it is given a new one. The mark is not synced, since a file system
 * commits it long before it writes back the changes that follow.
 */
export function voidChecksum(folder: string, name: string): Promise<void> {
  return writeFile(join(folder, name + CHANGED), "");
}

/** The files that the folder's manifest vouches for. */
export async function filesIn(folder: string): Promise<SnapshotFile[]> {
  const { files } = await readManifest(folder);
  for (const file of files) {
    if (existsSync(join(folder, file.name + CHANGED))) file.crc32 = undefined;
  }
  return files;
}

function store(folder: string, manifest: SnapshotPart): Promise<void> {
  const text = toJsonString(SnapshotPartSchema, manifest, { prettySpaces: 2 });
  return writeDurably(join(folder, MANIFEST), text);
}

async function readManifest(folder: string): Promise<SnapshotPart> {
  const text = await readIfPresent(join(folder, MANIFEST));
  if (text === undefined) throw new Damage(`${MANIFEST} is missing`);
  let manifest: SnapshotPart;
  try {
    manifest = fromJsonString(SnapshotPartSchema, text, { ignoreUnknownFields: true });
  } catch (error) {
    throw new Damage(`${MANIFEST} cannot be read (${messageOf(error)})`);
  }
  if (manifest.format === FORMAT) return manifest;
  throw new Damage(`${MANIFEST} has the unknown format ${manifest.format}`);
}

/** Throws Damage unless the file is there, with the length that its manifest says. */
export async function checkLength(file: SnapshotFile, folder: string): Promise<BigIntStats> {
  const found = await unlessMissing(stat(join(folder, file.name), { bigint: true }));
  if (!found) throw new Damage(`${file.name} is missing`);
  if (found.size === file.sizeBytes) return found;
  throw new Damage(`${file.name} has ${found.size} of ${file.sizeBytes} bytes`);
}
