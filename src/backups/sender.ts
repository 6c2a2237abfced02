// Sends one moment of an instance to the bucket, with all that it needs and the bucket lacks.
import { join } from "node:path";
import { create } from "@bufbuild/protobuf";
import { LRUCache } from "lru-cache";
import { objectsOf } from "../bucket/bucket.js";
import { Upload } from "../bucket/upload.js";
import { COPY_TIMEOUT_MS } from "../capsules/file-systems.js";
import { required } from "../core/required.js";
import { isLayerName } from "../disks/chain.js";
import {
  type Backup,
  type BackupFile,
  type BackupPart,
  BackupPartSchema,
  BackupSchema,
} from "../gen/barista/journal/v1/bucket_pb.js";
import { CapsuleObjectType as Type } from "../gen/barista/node/v1alpha1/node_pb.js";
import { namesIn } from "../host/files.js";
import { run } from "../host/programs.js";
import { hashOfFile, tarOf } from "../images/layout.js";
import { hasMemory } from "../instances/snapshot-catalog.js";
import { sizeOnceExpanded } from "../instances/steps/copies.js";
import { imageDigestOf, type Manifest } from "../journal/records.js";
import { filesIn } from "../snapshots/manifest.js";
import type { Part } from "../snapshots/snapshot-store.js";
import { type Stores, withScratch } from "./stores.js";

export const IMAGE_ARCHIVE = "files.tar";

type Kind = Pick<BackupPart, "type"> &
  Partial<Pick<BackupPart, "volume" | "identity" | "imageConfig">>;

interface Files {
  names: string[];
  /** Lends `send` the path of one of them. */
  lend(name: string, send: (path: string) => Promise<BackupFile>): Promise<BackupFile>;
}

const inFolder = (folder: string, names: string[]): Files => ({
  names,
  lend: (name, send) => send(join(folder, name)),
});

/** By path. A packed image is large, and is asked for at every upload. */
const packedHashes = new LRUCache<string, string>({
  max: 1024,
  ttl: 600_000,
  fetchMethod: (path) => hashOfFile(path),
});

export class Sender {
  /** What the bucket has and keeps, the latest last. */
  readonly #kept: BackupPart[];

  constructor(
    private readonly stores: Stores,
    private readonly generation: string,
    /** The parts of a head that stays until the new one is there. */
    base: BackupPart[],
    private readonly takesHints = true,
  ) {
    this.#kept = [...base];
  }

  /** For any snapshot but a pause. */
  async snapshot(manifest: Manifest, withVolumes: boolean, signal: AbortSignal): Promise<Backup> {
    const files = await this.#filesOf(manifest, "disk", signal);
    const memory = await this.#memory(manifest, signal);
    const disk = await this.#disk({ type: Type.DISK }, files, signal);
    return this.#backup(manifest, [...disk, ...memory], withVolumes, signal);
  }

  /** For an instance's own disk, and its pause if it has one. No operation may be at work on it. */
  async rest(manifest: Manifest, signal: AbortSignal): Promise<Backup> {
    const runtime = required(
      this.stores.sandboxes.runtimeOf(manifest).snapshots,
      "a runtime with snapshots",
    );
    const memory = await this.#memory(manifest, signal);
    return withScratch(this.stores, async (folder) => {
      await runtime.copyDisk(manifest.snapshot.instanceId, folder, signal);
      const files = inFolder(folder, await namesIn(folder));
      const disk = await this.#disk({ type: Type.DISK }, files, signal);
      return this.#backup(manifest, [...disk, ...memory], true, signal);
    });
  }

  async image(digest: string, signal: AbortSignal): Promise<BackupPart> {
    const { images, room } = this.stores;
    const { rootfs, config, sizeBytes } = required(await images.get(digest), `the image ${digest}`);
    const kind = {
      type: Type.IMAGE,
      identity: `image ${digest}`,
      imageConfig: JSON.stringify(config),
    };
    const pack = (folder: string) =>
      room.claim(
        "a copy of the image",
        async () => sizeBytes,
        () =>
          run("tar", tarOf(rootfs, join(folder, IMAGE_ARCHIVE), "--sparse"), {
            signal,
            timeoutMs: COPY_TIMEOUT_MS,
          }),
      );
    return this.#unlessKept(kind, signal, () =>
      withScratch(this.stores, (folder) =>
        pack(folder).then(() => this.#send(kind, inFolder(folder, [IMAGE_ARCHIVE]), [], signal)),
      ),
    );
  }

  /** The parts that many instances share. */
  async common(manifest: Manifest, signal: AbortSignal): Promise<BackupPart[]> {
    const { images, bundles, sandboxes } = this.stores;
    const digest = imageDigestOf(manifest);
    const parts = [await this.image(digest, signal)];
    const add = async (kind: Kind, folder: string, names: string[]) =>
      parts.push(
        await this.#unlessKept(kind, signal, () =>
          this.#send(kind, inFolder(folder, names), [], signal),
        ),
      );
    const hasOwnKernel = !sandboxes.runtimeOf(manifest).snapshots?.readDisk;
    for (const name of hasOwnKernel ? await images.packedNames(digest) : []) {
      const identity = `packed ${await packedHashes.fetch(images.packedPath(digest, name))}`;
      await add({ type: Type.PACKED_IMAGE, identity }, images.packedPath(digest, ""), [name]);
    }
    const ref = manifest.snapshot.runtimeBundleRef;
    if (hasMemory(manifest))
      await add(
        { type: Type.BUNDLE, identity: `bundle ${ref}` },
        bundles.path(ref),
        await bundles.pathsIn(ref),
      );
    return parts;
  }

  async #backup(
    manifest: Manifest,
    own: BackupPart[],
    withVolumes: boolean,
    signal: AbortSignal,
  ): Promise<Backup> {
    const volumes = withVolumes ? await this.volumes(manifest, signal) : [];
    return create(BackupSchema, {
      manifest,
      parts: [...own, ...volumes, ...(await this.common(manifest, signal))],
    });
  }

  /** It comes before the disk, so that damaged memory fails an upload before anything is sent. */
  async #memory(manifest: Manifest, signal: AbortSignal): Promise<BackupPart[]> {
    const { snapshotId } = manifest.snapshot;
    if (!hasMemory(manifest)) return [];
    if (await this.stores.snapshots.isUsed(snapshotId))
      throw new Error("Its memory has run since it was saved.");
    const files = await this.#filesOf(manifest, "memory", signal);
    const earlier = this.#kept.filter(({ type }) => type === Type.MEMORY).slice(-2);
    return [await this.#send({ type: Type.MEMORY }, files, earlier, signal)];
  }

  /** A file that is in the page store is expanded only for as long as it is being sent. */
  async #filesOf(
    { snapshot: { snapshotId } }: Manifest,
    part: Part,
    signal: AbortSignal,
  ): Promise<Files> {
    const { snapshots, room } = this.stores;
    await snapshots.check(snapshotId, part, "quick");
    const folder = snapshots.folder(snapshotId, part);
    const lend: Files["lend"] = async (name, send) => {
      const recipe = await snapshots.recipeToExpand(snapshotId, part, name);
      if (!recipe) return send(join(folder, name));
      return withScratch(this.stores, async (scratch) => {
        const path = join(scratch, name);
        await room.claim(
          `a copy of the snapshot's ${part}`,
          async () => sizeOnceExpanded([recipe]),
          () => snapshots.expandTo(snapshotId, part, recipe, path, signal),
        );
        return send(path);
      });
    };
    return { names: (await filesIn(folder)).map(({ name }) => name), lend };
  }

  async volumes(
    { instance: { spec, project } }: Pick<Manifest, "instance">,
    signal: AbortSignal,
  ): Promise<BackupPart[]> {
    const { journal, volumes } = this.stores;
    const parts: BackupPart[] = [];
    for (const { source } of spec.mounts) {
      const volume =
        source.case === "volume" && journal.read.of(project).projects.findVolume(source.value);
      if (!volume) continue;
      await withScratch(this.stores, async (folder) => {
        await volumes.sealInto(volume, folder);
        parts.push(
          ...(await this.#disk(
            { type: Type.VOLUME, volume },
            inFolder(folder, await namesIn(folder)),
            signal,
          )),
        );
      });
    }
    return parts;
  }

  /** A sealed layer never changes, so each is a part of its own. */
  async #disk(kind: Kind, { names, lend }: Files, signal: AbortSignal): Promise<BackupPart[]> {
    // A layer that has gone was merged into a new one.
    const merged = this.#kept.filter(
      ({ type, files }) => type === kind.type && !names.includes(files[0]?.name ?? ""),
    );
    const parts: BackupPart[] = [];
    for (const name of names) {
      const own = { ...kind, identity: isLayerName(name) ? `layer ${name}` : "" };
      parts.push(
        await this.#unlessKept(own, signal, () =>
          this.#send(own, { names: [name], lend }, own.identity ? merged : [], signal),
        ),
      );
    }
    return parts;
  }

  async #unlessKept(
    kind: Kind,
    signal: AbortSignal,
    send: () => Promise<BackupPart>,
  ): Promise<BackupPart> {
    const { bucket } = this.stores;
    const { identity } = kind;
    if (!identity) return send();
    const found =
      this.#kept.find((it) => it.identity === identity) ??
      (this.takesHints && (await bucket.findHint(this.generation, identity, signal)));
    if (found) return this.#keep(create(BackupPartSchema, { ...kind, files: found.files }));
    const part = await send();
    // Older objects are safe only for as long as a head names them.
    if (objectsOf(part).every((name) => name.startsWith(`objects/${this.generation}/`)))
      await bucket.putHint(this.generation, part, signal);
    return part;
  }

  async #send(
    kind: Kind,
    { names, lend }: Files,
    alike: BackupPart[],
    signal: AbortSignal,
  ): Promise<BackupPart> {
    const upload = new Upload(this.stores.bucket, this.generation, signal);
    for (const file of alike.flatMap(({ files }) => files)) await upload.learn(file);
    const files = [];
    for (const name of names) files.push(await lend(name, (path) => upload.send(name, path)));
    await upload.finish();
    return this.#keep(create(BackupPartSchema, { ...kind, files }));
  }

  #keep(part: BackupPart): BackupPart {
    this.#kept.push(part);
    return part;
  }
}
