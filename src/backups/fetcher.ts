// Brings back onto the node's disk what only the bucket has.
import { existsSync } from "node:fs";
import { mkdir } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { download } from "../bucket/download.js";
import { COPY_TIMEOUT_MS } from "../capsules/file-systems.js";
import { allEnded } from "../core/all-ended.js";
import { required } from "../core/required.js";
import { Turns } from "../core/turns.js";
import type { Backup, BackupFile, BackupPart } from "../gen/barista/journal/v1/bucket_pb.js";
import { SnapshotTier, CapsuleObjectType as Type } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Volume } from "../gen/barista/node/v1alpha1/volumes_pb.js";
import { syncPath } from "../host/files.js";
import { run } from "../host/programs.js";
import type { StoredImage } from "../images/image-store.js";
import { TAR_FLAGS } from "../images/layout.js";
import { amended, hasMemory } from "../instances/snapshot-catalog.js";
import { imageDigestOf, isOffloaded, type Manifest } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";
import { snapshotOf } from "./contents.js";
import { IMAGE_ARCHIVE } from "./sender.js";
import { type Stores, withScratch } from "./stores.js";
import { templateSubjects } from "./templates.js";

const partsIn = ({ parts }: Backup, type: Type) => parts.filter((it) => it.type === type);
const filesOf = (parts: BackupPart[]) => parts.flatMap(({ files }) => files);

export class Fetcher {
  /** By the id of an instance or a snapshot, or the identity of a part. Removing such files takes a turn too. */
  readonly turns = new Turns();

  constructor(private readonly stores: Stores) {}

  /** The caller has the instance to itself. */
  async instance(id: string, signal: AbortSignal): Promise<void> {
    const { journal, sandboxes } = this.stores;
    const record = journal.read.findInstance(id);
    if (!record?.isOffloaded) return;
    const backup = required(
      journal.read.heads.find(id)?.rest,
      "the backup of an offloaded instance",
    );
    const pause = journal.read.findSnapshot(record.pauseSnapshotId);
    const runtime = required(sandboxes.runtimeOf(record).snapshots, "a runtime with snapshots");
    const fetchDisk = async (folder: string) => {
      await this.#download(filesOf(partsIn(backup, Type.DISK)), folder, signal, "synced");
      await runtime.takeDisk(id, folder);
    };
    await allEnded([
      withScratch(this.stores, fetchDisk),
      this.#memory(backup, pause, signal),
      this.#common(backup, record, signal),
    ]);
    signal.throwIfAborted();
    await journal.commit((tx) => {
      tx.edit(id).isOffloaded = false;
      noteFetched(tx, record.pauseSnapshotId);
    });
  }

  async snapshot(id: string, signal: AbortSignal): Promise<void> {
    const { journal, snapshots, bucket } = this.stores;
    const { read } = journal;
    const lookUp = () => [read.findSnapshot(id) ?? []].flat().find(isOffloaded);
    if (!lookUp()) return;
    await this.turns.take(id, async () => {
      const manifest = lookUp();
      if (!manifest) return;
      const subjects = [...templateSubjects(read, bucket.key, id), manifest.snapshot.instanceId];
      const backup = subjects
        .flatMap((it) => read.heads.find(it)?.snapshots ?? [])
        .find((it) => snapshotOf(it)?.snapshotId === id);
      if (!backup) throw new Error(`The snapshot ${id} has been deleted meanwhile.`);
      const fetchDisk = async () => {
        await this.#download(
          filesOf(partsIn(backup, Type.DISK)),
          await snapshots.begin(id, "disk"),
          signal,
        );
        await snapshots.seal(manifest.snapshot, "disk");
      };
      await allEnded([
        fetchDisk(),
        this.#memory(backup, manifest, signal),
        this.#common(backup, manifest, signal),
      ]);
      await journal.commit((tx) => noteFetched(tx, id));
    });
  }

  volume(backup: Backup, volume: Volume, signal: AbortSignal): Promise<void> {
    const parts = partsIn(backup, Type.VOLUME).filter((it) => it.volume?.name === volume.name);
    return withScratch(this.stores, async (folder) => {
      await this.#download(filesOf(parts), folder, signal, "synced");
      await this.stores.volumes.adopt(volume, folder);
    });
  }

  /** Stores the image unless the node has it, and lets the project use it. */
  async image(
    digest: string,
    project: string,
    part: BackupPart,
    signal: AbortSignal,
  ): Promise<void> {
    const { images, journal } = this.stores;
    const add = () =>
      images.add(digest, { signal, onProgress() {} }, async (rootfs, { workDir }) => {
        await this.#download(part.files, workDir, signal);
        await mkdir(rootfs);
        const args = [
          "-xpf",
          join(workDir, IMAGE_ARCHIVE),
          ...TAR_FLAGS,
          "--warning=no-timestamp",
          "-C",
          rootfs,
        ];
        await this.#withRoom(part.files, () =>
          run("tar", args, { signal, timeoutMs: COPY_TIMEOUT_MS }),
        );
        return { config: JSON.parse(part.imageConfig) as StoredImage["config"] };
      });
    const image = await this.turns.take(digest, async () => (await images.get(digest)) ?? add());
    if (!journal.read.of(project).projects.hasImage(digest))
      await journal.commit((tx) => tx.projects.claimImage({ ...image, project }));
  }

  async #memory(
    backup: Backup,
    manifest: Manifest | undefined,
    signal: AbortSignal,
  ): Promise<void> {
    if (!hasMemory(manifest)) return;
    const { snapshots } = this.stores;
    const { snapshotId } = manifest.snapshot;
    await this.#download(
      filesOf(partsIn(backup, Type.MEMORY)),
      await snapshots.begin(snapshotId, "memory"),
      signal,
    );
    await snapshots.seal(manifest.snapshot, "memory");
    snapshots.oweChecksums(snapshotId);
  }

  async #common(
    backup: Backup,
    owner: Pick<Manifest, "instance">,
    signal: AbortSignal,
  ): Promise<void> {
    const { images, bundles } = this.stores;
    const digest = imageDigestOf(owner);
    const fetchImage = async () => {
      for (const part of partsIn(backup, Type.IMAGE))
        await this.image(digest, owner.instance.project, part, signal);
      for (const file of filesOf(partsIn(backup, Type.PACKED_IMAGE))) {
        if (existsSync(images.packedPath(digest, file.name))) continue;
        await images.packed(digest, file.name, signal, (_, to, signal) =>
          this.#download([{ ...file, name: basename(to) }], dirname(to), signal),
        );
      }
    };
    // Only a node that has the store key can have written it, so the host may run it.
    const fetchBundle = ({ identity, files }: BackupPart) =>
      this.turns.take(identity, async () => {
        if (bundles.has(snapshotOf(backup)?.runtimeBundleRef ?? "")) return;
        await withScratch(this.stores, async (folder) => {
          await this.#download(files, folder, signal);
          await bundles.add(
            Object.fromEntries(files.map(({ name }) => [name, join(folder, name)])),
          );
        });
      });
    await allEnded([fetchImage(), ...partsIn(backup, Type.BUNDLE).map(fetchBundle)]);
  }

  async #download(
    files: BackupFile[],
    folder: string,
    signal: AbortSignal,
    how?: "synced",
  ): Promise<void> {
    await this.#withRoom(files, () => download(this.stores.bucket, files, folder, signal));
    if (how) await allEnded(files.map(({ name }) => syncPath(join(folder, name))));
  }

  #withRoom<T>(files: BackupFile[], work: () => Promise<T>): Promise<T> {
    const bytes = files.reduce((sum, { dataBytes }) => sum + Number(dataBytes), 0);
    return this.stores.room.claim("what the bucket has of it", async () => bytes, work);
  }
}

function noteFetched(tx: Transaction, snapshotId: string): void {
  const manifest = tx.read.findSnapshot(snapshotId);
  if (manifest)
    tx.putSnapshot(amended(manifest, { tier: SnapshotTier.LOCAL }), tx.read.isListed(snapshotId));
}
