// Puts a snapshot and all that it needs into a capsule, and takes them out again.
import { chmod, copyFile, mkdir, readFile } from "node:fs/promises";
import { join } from "node:path";
import { create, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { type BundleStore, refOf } from "../bundles/index.js";
import { required } from "../core/required.js";
import { CapsuleContentSchema } from "../gen/barista/journal/v1/journal_pb.js";
import {
  type CapsuleManifest,
  CapsuleManifestSchema,
  type CapsuleObject,
  type CapsuleObjectSchema,
  CapsuleObjectType as Type,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Volume } from "../gen/barista/node/v1alpha1/volumes_pb.js";
import { OCI_ARCH } from "../host/machine.js";
import { ociConfigSchema, toImageConfig, toOciConfig } from "../images/image-config.js";
import type { ImageStore, StoredImage } from "../images/image-store.js";
import { digestFor, type MadeImages } from "../images/made-images.js";
import { parseJson } from "../images/parse-json.js";
import type { Watcher } from "../images/shared-work.js";
import {
  bootResourcesOf,
  type CapsuleRecord,
  imageDigestOf,
  type Manifest,
} from "../journal/records.js";
import { vmMemoryMib } from "../runtimes/limits.js";
import { OVERLAY_FOLDERS } from "../runtimes/local/disk.js";
import { filesIn } from "../snapshots/manifest.js";
import { VOLUME_FOLDERS, type VolumeStore } from "../volumes/volume-store.js";
import { readManifest, readObjects, writeCapsule } from "./capsule-file.js";
import type { CapsuleStore, Draft, Keep } from "./capsule-store.js";
import { packBlocks, packFiles, packTar, unpackBlocks, unpackFiles } from "./file-systems.js";
import {
  checkManifest,
  damaged,
  incompatible,
  objectOf,
  objectsOf,
  recordOf,
  SCHEMA_VERSION,
} from "./manifest.js";
import { Reader } from "./reader.js";
import { withHoles, withoutHoles } from "./sparse.js";

/** What a guest's kernel may add to its memory. */
const KERNEL_MIB = 1024n;
/** The node itself reads a memory's lists, whole. */
const LIST = { name: /\.(txt|json)$/, mostBytes: 8 << 20 };

interface Stores {
  store: CapsuleStore;
  images: ImageStore;
  madeImages: MadeImages;
  bundles: BundleStore;
  volumes: VolumeStore;
  claimedPath: string;
}

/** The folders of a snapshot's parts, which nothing else uses meanwhile. */
export interface Folders {
  memory?: string;
  disk: string;
  /** Whether the host mounts the disk's file system, and not the guest. */
  isHostsDisk: boolean;
}

interface Storing {
  nowMs: number;
  signal: AbortSignal;
  /** Takes the record of the durable capsule, or refuses it. */
  keep: Keep;
}

/** The digest that a capsule's image has here. That of its source cannot be verified, since only the files travel. */
export function importedDigestOf({ capsule: { manifest }, content }: CapsuleRecord): string {
  const objects = [Type.IMAGE, Type.PACKED_IMAGE].flatMap((type) => objectsOf(manifest, type));
  return digestFor(
    "capsule",
    content.imageConfig,
    ...objects.map(({ name, digest }) => [name, digest]),
  );
}

export function imageConfigOf({ content }: CapsuleRecord) {
  const config = parseJson(ociConfigSchema, content.imageConfig);
  if (!config) throw damaged("its image has no valid configuration");
  if (config.architecture === OCI_ARCH) return toImageConfig(config);
  throw incompatible(
    `The capsule is for another architecture than ${OCI_ARCH}. Import it on a host like its own.`,
  );
}

export class Capsules {
  constructor(private readonly stores: Stores) {}

  pack(source: Manifest, folders: Folders, volumes: Volume[], { nowMs, signal, keep }: Storing) {
    return this.stores.store.add(
      signal,
      async (draft) => {
        const image = required(
          await this.stores.images.get(imageDigestOf(source)),
          "the source's image",
        );
        const imageConfig = JSON.stringify({
          architecture: OCI_ARCH,
          os: "linux",
          config: toOciConfig(image.config),
        });
        const content = { source, volumes, imageConfig, exportedAt: timestampFromMs(nowMs) };
        const metadata = toBinary(CapsuleContentSchema, create(CapsuleContentSchema, content));
        const { cpuClass, templateHash, runtimeBundleRef, kind, instanceId } = source.snapshot;
        const objects: MessageInitShape<typeof CapsuleObjectSchema>[] = [
          { type: Type.METADATA, ...(await draft.add([metadata])) },
        ];
        for await (const object of this.#objectsOf(
          draft,
          image,
          runtimeBundleRef,
          folders,
          volumes,
        ))
          objects.push(object);
        const manifest = create(CapsuleManifestSchema, {
          ...{
            schemaVersion: SCHEMA_VERSION,
            cpuClass,
            templateHash,
            runtimeBundleRef,
            kind,
            objects,
          },
          lineageId: source.instance.lineage?.lineageId ?? instanceId,
        });
        // A capsule that no node would take must not pass for a backup.
        checkManifest(manifest);
        return recordOf(manifest, metadata, source.instance.project, nowMs);
      },
      keep,
    );
  }

  async *#objectsOf(
    draft: Draft,
    image: StoredImage,
    bundleRef: string,
    folders: Folders,
    included: Volume[],
  ) {
    const { images, bundles, volumes, claimedPath } = this.stores;
    const { memory, disk, isHostsDisk } = folders;
    // These come first, so that they are as close to the snapshot's moment as can be.
    const volumesIn = (folder: string) =>
      included.map((volume) => ({ volume, sealed: join(folder, volume.name) }));
    yield* await this.stores.store.withScratch(draft.signal, async (scratch) => {
      for (const { volume, sealed } of volumesIn(scratch))
        await mkdir(sealed).then(() => volumes.sealInto(volume, sealed));
      const packed = [];
      for (const { volume, sealed } of volumesIn(scratch))
        packed.push({
          type: Type.VOLUME,
          name: volume.name,
          ...(await packFiles(draft, sealed, VOLUME_FOLDERS, claimedPath)),
        });
      return packed;
    });
    yield { type: Type.IMAGE, ...(await packTar(draft, image.rootfs)) };
    const blocks = isHostsDisk
      ? packFiles(draft, disk, OVERLAY_FOLDERS, claimedPath)
      : packBlocks(draft, disk);
    yield { type: Type.DISK, ...(await blocks) };
    if (!memory) return;
    for (const { name } of await filesIn(memory))
      yield { type: Type.MEMORY, name, ...(await draft.add(withoutHoles(join(memory, name)))) };
    for (const name of isHostsDisk ? [] : await images.packedNames(image.digest))
      yield {
        type: Type.PACKED_IMAGE,
        name,
        ...(await draft.addFile(images.packedPath(image.digest, name))),
      };
    for (const name of await bundles.pathsIn(bundleRef))
      yield {
        type: Type.BUNDLE,
        name,
        ...(await draft.addFile(join(bundles.path(bundleRef), name))),
      };
  }

  /** Stores the capsule in a file, once `admit` has passed its manifest. */
  async receive(
    chunks: AsyncIterable<Uint8Array>,
    project: string,
    { nowMs, signal, keep }: Storing,
    admit: (manifest: CapsuleManifest) => void,
  ): Promise<CapsuleRecord> {
    const file = new Reader(chunks);
    const manifest = await readManifest(file);
    admit(manifest);
    return this.stores.store.add(
      signal,
      async (draft) => {
        await readObjects(file, manifest, draft);
        return recordOf(
          manifest,
          await readFile(draft.pathOf(objectOf(manifest, Type.METADATA))),
          project,
          nowMs,
        );
      },
      keep,
    );
  }

  send(record: CapsuleRecord): AsyncIterable<Uint8Array> {
    return writeCapsule(this.stores.store, record);
  }

  verify(record: CapsuleRecord): Promise<void> {
    return this.stores.store.verify(record);
  }

  remove(...capsule: Parameters<CapsuleStore["remove"]>): Promise<void> {
    return this.stores.store.remove(...capsule);
  }

  async unpackImage(record: CapsuleRecord, watcher: Watcher): Promise<StoredImage> {
    const { store, images, madeImages } = this.stores;
    const { capsule } = record;
    const made = { digest: importedDigestOf(record), config: imageConfigOf(record) };
    const image = await madeImages.unpack(
      store.pathOf(capsule, objectOf(capsule.manifest, Type.IMAGE)),
      made,
      watcher,
    );
    const [packed] = objectsOf(capsule.manifest, Type.PACKED_IMAGE);
    if (!packed) return image;
    await images.packed(image.digest, packed.name, watcher.signal, (_, to) =>
      copyFile(store.pathOf(capsule, packed), to).then(() => chmod(to, 0o644)),
    );
    return { ...image, sizeBytes: image.sizeBytes + Number(packed.length) };
  }

  /** The host will run these programs, so an administrator must have vouched for them. */
  async unpackBundle({ capsule, content }: CapsuleRecord): Promise<void> {
    const { store, bundles } = this.stores;
    const objects = objectsOf(capsule.manifest, Type.BUNDLE);
    const hashes = objects.map(({ name: path, digest }) => ({
      path,
      hash: digest.replace("sha256:", ""),
    }));
    if (refOf(hashes) !== content.source.snapshot.runtimeBundleRef)
      throw damaged("its bundle is not the one that its memory needs");
    await bundles.add(
      Object.fromEntries(objects.map((it) => [it.name, store.pathOf(capsule, it)])),
    );
  }

  /** The folders are empty. The caller makes the memory durable. */
  unpackSnapshot(
    { capsule, content }: CapsuleRecord,
    { memory, disk, isHostsDisk }: Folders,
    stop: AbortSignal,
  ) {
    const { store, claimedPath } = this.stores;
    const sizeMib = content.source.instance.resources.diskMib;
    const booted = bootResourcesOf(content.source);
    // A VM's memory is as large as its file. gVisor's image also has the files of /tmp, which are no holes.
    const mostBytesOf = ({ name, length }: CapsuleObject) =>
      LIST.name.test(name)
        ? LIST.mostBytes
        : Number(
            isHostsDisk
              ? ((booted.memMib + KERNEL_MIB) << 20n) + length
              : vmMemoryMib(booted) << 20n,
          );
    return store.withScratch(stop, async (_, signal) => {
      const from = store.pathOf(capsule, objectOf(capsule.manifest, Type.DISK));
      if (isHostsDisk)
        await unpackFiles(from, disk, { layout: OVERLAY_FOLDERS, sizeMib, claimedPath }, signal);
      else await unpackBlocks(from, disk, sizeMib, signal);
      for (const object of objectsOf(capsule.manifest, Type.MEMORY))
        await withHoles(
          store.pathOf(capsule, object),
          join(required(memory, "the memory's folder"), object.name),
          mostBytesOf(object),
          signal,
        );
    });
  }

  async unpackVolumes({ capsule, content }: CapsuleRecord, stop: AbortSignal): Promise<void> {
    const { store, volumes, claimedPath } = this.stores;
    for (const [n, object] of objectsOf(capsule.manifest, Type.VOLUME).entries()) {
      const { name, sizeMib } = required(content.volumes[n], "the volume of an object");
      await store.withScratch(stop, async (disk, signal) => {
        await unpackFiles(
          store.pathOf(capsule, object),
          disk,
          { layout: VOLUME_FOLDERS, sizeMib, claimedPath },
          signal,
        );
        await volumes.adopt({ project: capsule.project, name }, disk);
      });
    }
  }
}
