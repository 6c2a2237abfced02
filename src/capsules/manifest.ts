// What a capsule may have. Nothing in one is believed until it has passed here.
import { createHash } from "node:crypto";
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { BaristaError } from "../core/errors.js";
import { isDigest } from "../core/image-source.js";
import { CapsuleContentSchema } from "../gen/barista/journal/v1/journal_pb.js";
import {
  type CapsuleManifest,
  CapsuleManifestSchema,
  type CapsuleObject,
  CapsuleSchema,
  CapsuleStorage,
  ErrorReason,
  SnapshotKind,
  CapsuleObjectType as Type,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { CapsuleRecord } from "../journal/records.js";

export const SCHEMA_VERSION = "barista.capsule/1";
export const MAX_METADATA_BYTES = 4 << 20;
export const MAX_MANIFEST_BYTES = 64 << 10;
const MAX_OBJECTS = 256;
const MAX_MEMORY_FILES = 8;
const MAX_TOTAL_BYTES = 8n << 40n;

const NONE = /^$/;
/** For each type, the names that its objects may have. They become the names of files. */
const NAMES: Partial<Record<Type, RegExp>> = {
  [Type.METADATA]: NONE,
  [Type.IMAGE]: NONE,
  [Type.DISK]: NONE,
  // The snapshot store gives other names a meaning of its own.
  [Type.MEMORY]: /^(?!manifest\.json$)[a-z][\w-]{0,63}\.(img|json|txt|bin|state)$/,
  [Type.PACKED_IMAGE]: /^[a-z][\w.-]{0,63}$/,
  [Type.BUNDLE]: /^\w[\w.+-]{0,127}(\/\w[\w.+-]{0,127}){0,7}$/,
  [Type.VOLUME]: /^[a-z0-9][a-z0-9._-]{0,62}$/,
};

export function damaged(why: string): BaristaError {
  const message = `The capsule is damaged: ${why}. Copy it again, or export a new one.`;
  return new BaristaError(ErrorReason.CAPSULE_VERIFICATION_FAILED, message);
}

export function incompatible(message: string): BaristaError {
  return new BaristaError(ErrorReason.CAPSULE_INCOMPATIBLE, message);
}

export function capsuleIdOf(manifest: CapsuleManifest): string {
  return `sha256:${createHash("sha256").update(toBinary(CapsuleManifestSchema, manifest)).digest("hex")}`;
}

export const totalBytesOf = ({ objects }: CapsuleManifest) =>
  objects.reduce((sum, { length }) => sum + length, 0n);

export const objectsOf = ({ objects }: CapsuleManifest, type: Type) =>
  objects.filter((it) => it.type === type);

/** For a type of which every capsule has one. */
export function objectOf(manifest: CapsuleManifest, type: Type): CapsuleObject {
  const [object] = objectsOf(manifest, type);
  if (object) return object;
  throw damaged(`it has no ${Type[type].toLowerCase()}`);
}

export function checkManifest(manifest: CapsuleManifest): void {
  const { schemaVersion, objects } = manifest;
  if (schemaVersion !== SCHEMA_VERSION) {
    throw incompatible(
      `The capsule's format is ${JSON.stringify(schemaVersion.slice(0, 40))}, and this node reads "${SCHEMA_VERSION}". Upgrade Barista.`,
    );
  }
  if (objects.length > MAX_OBJECTS || totalBytesOf(manifest) > MAX_TOTAL_BYTES)
    throw damaged(
      `it has more than ${MAX_OBJECTS} objects, or more than ${MAX_TOTAL_BYTES >> 40n} TiB`,
    );
  const seen = new Set<string>();
  for (const { type, name, digest } of objects) {
    const key = `${type} ${name}`;
    if (!NAMES[type]?.test(name) || !isDigest(digest) || seen.has(key))
      throw damaged(`its object ${JSON.stringify(name.slice(0, 100))} is not valid`);
    seen.add(key);
  }
  if (
    objectsOf(manifest, Type.MEMORY).length > MAX_MEMORY_FILES ||
    objectsOf(manifest, Type.PACKED_IMAGE).length > 1
  )
    throw damaged("it has too many files of memory, or too many images");
  for (const type of [Type.IMAGE, Type.DISK]) objectOf(manifest, type);
  if (objectOf(manifest, Type.METADATA).length > MAX_METADATA_BYTES)
    throw damaged("its metadata is too large");
}

/** `metadata` is the content of the manifest's object of that type. */
export function recordOf(
  manifest: CapsuleManifest,
  metadata: Uint8Array,
  project: string,
  nowMs: number,
) {
  const content = parse(() => fromBinary(CapsuleContentSchema, metadata));
  const { snapshot, instance, bootstrap } = content.source ?? {};
  if (!snapshot || !instance?.spec?.template?.oci || !instance.resources || !bootstrap)
    throw damaged("its metadata lacks the instance");
  const hasMemory = objectsOf(manifest, Type.MEMORY).length > 0;
  const volumes = objectsOf(manifest, Type.VOLUME).map(({ name }) => name);
  if (
    snapshot.kind !== (hasMemory ? SnapshotKind.MEMORY_AND_DISK : SnapshotKind.DISK_ONLY) ||
    String(volumes) !== String(content.volumes.map(({ name }) => name))
  )
    throw damaged("its metadata does not match its objects");
  const capsule = {
    ...{ capsuleId: capsuleIdOf(manifest), manifest, project, storage: CapsuleStorage.LOCAL_DIR },
    ...{ totalSizeBytes: totalBytesOf(manifest), createdAt: timestampFromMs(nowMs) },
  };
  return { capsule: create(CapsuleSchema, capsule), content } as CapsuleRecord;
}

export function parse<T>(decode: () => T): T {
  try {
    return decode();
  } catch {
    throw damaged("what describes it cannot be read");
  }
}
