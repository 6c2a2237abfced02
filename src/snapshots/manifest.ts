import { open, stat } from "node:fs/promises";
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
const CHUNK_BYTES = 2 << 20;
export const MANIFEST = "manifest.json";

/** A quick check reads only the files that were written to since the seal. */
export type Depth = "quick" | "thorough";

/** Makes the folder's files durable, and then a manifest that vouches for them. */
export async function writeManifest(folder: string, snapshot: Snapshot): Promise<void> {
  const describing = (await namesIn(folder)).map(async (name) => {
    const path = join(folder, name);
    await syncPath(path);
    const { size, mtimeNs } = await stat(path, { bigint: true });
    return create(SnapshotFileSchema, { name, sizeBytes: size, modifiedNs: mtimeNs });
  });
  const files = await Promise.all(describing);
  await store(folder, create(SnapshotManifestSchema, { format: FORMAT, snapshot, files }));
}

/** Gives a checksum to each of the manifest's files that has none, except `unread`. */
export async function addChecksums(folder: string, unread?: string): Promise<void> {
  const manifest = await readManifest(folder);
  for (const file of manifest.files) {
    if (file.name !== unread) file.crc32 ??= await checksum(join(folder, file.name));
  }
  await store(folder, manifest);
}

/** The files that the folder's manifest vouches for. */
export async function filesIn(folder: string): Promise<SnapshotFile[]> {
  return (await readManifest(folder)).files;
}

function store(folder: string, manifest: SnapshotManifest): Promise<void> {
  const text = toJsonString(SnapshotManifestSchema, manifest, { prettySpaces: 2 });
  return writeDurably(join(folder, MANIFEST), text);
}

async function readManifest(folder: string): Promise<SnapshotManifest> {
  const text = await readIfPresent(join(folder, MANIFEST));
  if (text === undefined) throw new Damage(`${MANIFEST} is missing`);
  let manifest: SnapshotManifest;
  try {
    manifest = fromJsonString(SnapshotManifestSchema, text, { ignoreUnknownFields: true });
  } catch (error) {
    throw new Damage(`${MANIFEST} cannot be read (${messageOf(error)})`);
  }
  if (manifest.format === FORMAT) return manifest;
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

/** Two buffers take turns, so that one is read into while the other is summed. */
async function checksum(path: string): Promise<number> {
  const file = await open(path, "r");
  try {
    const read = (buffer: Buffer) => file.read(buffer, 0, CHUNK_BYTES, null);
    let spare: Buffer = Buffer.allocUnsafe(CHUNK_BYTES);
    let reading = read(Buffer.allocUnsafe(CHUNK_BYTES));
    for (let sum = 0; ; ) {
      const { buffer, bytesRead } = await reading;
      if (bytesRead === 0) return sum;
      reading = read(spare);
      sum = crc32(buffer.subarray(0, bytesRead), sum);
      spare = buffer;
    }
  } finally {
    await file.close();
  }
}
