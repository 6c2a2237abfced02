import { createReadStream } from "node:fs";
import { mkdir, readFile, stat } from "node:fs/promises";
import { join } from "node:path";
import { crc32 } from "node:zlib";
import { create, fromJsonString, toJsonString } from "@bufbuild/protobuf";
import { BaristaError, messageOf } from "../core/errors.js";
import {
  type SnapshotFile,
  SnapshotFileSchema,
  type SnapshotManifest,
  SnapshotManifestSchema,
} from "../gen/barista/journal/v1/journal_pb.js";
import { ErrorReason, type Snapshot } from "../gen/barista/node/v1alpha1/node_pb.js";
import {
  namesIn,
  readIfPresent,
  remove,
  syncPath,
  unlessMissing,
  writeDurably,
} from "../host/files.js";

const FORMAT = 1;
const MANIFEST = "manifest.json";

/** A file of this name in a snapshot's folder says that its memory has run, and the disk moved on. */
export const USED_MARK = "used";

/** A folder for each snapshot: the files that a runtime wrote, and a manifest that vouches for them. */
export class SnapshotStore {
  constructor(private readonly dir: string) {}

  folder(snapshotId: string): string {
    return join(this.dir, snapshotId);
  }

  list(): Promise<string[]> {
    return namesIn(this.dir);
  }

  /** Makes the snapshot's folder, empty. */
  async begin(snapshotId: string): Promise<string> {
    await this.remove(snapshotId);
    await mkdir(this.folder(snapshotId), { recursive: true, mode: 0o700 });
    return this.folder(snapshotId);
  }

  /** Makes the folder durable, with a manifest, and fills in the snapshot's size. */
  async seal(snapshot: Snapshot): Promise<void> {
    const folder = this.folder(snapshot.snapshotId);
    const sealing = (await namesIn(folder)).map(async (name) => {
      const path = join(folder, name);
      // The checksum is read from the page cache while the disk writes, so it adds little time.
      const [sum] = await Promise.all([checksum(path), syncPath(path)]);
      const { size, blocks, mtimeNs } = await stat(path, { bigint: true });
      snapshot.sizeBytes += blocks * 512n;
      return create(SnapshotFileSchema, { name, sizeBytes: size, crc32: sum, modifiedNs: mtimeNs });
    });
    const files = await Promise.all(sealing);
    const manifest = create(SnapshotManifestSchema, { format: FORMAT, snapshot, files });
    const text = toJsonString(SnapshotManifestSchema, manifest, { prettySpaces: 2 });
    await Promise.all([writeDurably(join(folder, MANIFEST), text), syncPath(this.dir)]);
  }

  /**
   * Throws SNAPSHOT_INVALIDATED if a file is damaged. A quick check compares lengths, and reads only
   * the files that were written to since the seal. A thorough one reads them all.
   */
  async check(snapshotId: string, depth: "quick" | "thorough"): Promise<void> {
    const { files } = await this.#manifest(snapshotId);
    for (const file of files) {
      const damage = await damageTo(file, this.folder(snapshotId), depth);
      if (damage) throw damaged(snapshotId, `${file.name} ${damage}`);
    }
  }

  async isUsed(snapshotId: string): Promise<boolean> {
    return (await readIfPresent(join(this.folder(snapshotId), USED_MARK))) !== undefined;
  }

  remove(snapshotId: string): Promise<void> {
    return remove(this.folder(snapshotId));
  }

  async #manifest(snapshotId: string): Promise<SnapshotManifest> {
    const text = await unlessMissing(readFile(join(this.folder(snapshotId), MANIFEST), "utf8"));
    if (text === undefined) throw damaged(snapshotId, `${MANIFEST} is missing`);
    try {
      return fromJsonString(SnapshotManifestSchema, text, { ignoreUnknownFields: true });
    } catch (error) {
      throw damaged(snapshotId, `${MANIFEST} cannot be read (${messageOf(error)})`);
    }
  }
}

async function damageTo(file: SnapshotFile, folder: string, depth: "quick" | "thorough") {
  const path = join(folder, file.name);
  const found = await unlessMissing(stat(path, { bigint: true }));
  if (!found) return "is missing";
  if (found.size !== file.sizeBytes) return `has ${found.size} of ${file.sizeBytes} bytes`;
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

function damaged(snapshotId: string, what: string): BaristaError {
  return new BaristaError(
    ErrorReason.SNAPSHOT_INVALIDATED,
    `Snapshot ${snapshotId} is damaged: ${what}.`,
  );
}
