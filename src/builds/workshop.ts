import type { Connection } from "../client/connection.js";
import { perform } from "../client/operations.js";
import { invalid } from "../core/errors.js";
import { newId } from "../core/ids.js";
import { madeImageRef } from "../core/image-source.js";
import { required } from "../core/required.js";
import type { OciImageRef } from "../gen/barista/node/v1alpha1/node_pb.js";
import { remove } from "../host/files.js";
import { EMPTY_CONFIG } from "../images/image-config.js";
import type { ImageStore, StoredImage } from "../images/image-store.js";
import { digestFor, type MadeImages } from "../images/made-images.js";
import type { Tree } from "../images/tree.js";
import type { Uploads } from "../images/uploads.js";
import type { Journal } from "../journal/journal.js";
import { checkDiskIsLeft, checkImageFits } from "../projects/quotas.js";
import type { BuiltStage, Events } from "./stage.js";

export interface BuildNeeds {
  journal: Journal;
  images: Pick<ImageStore, "get" | "remove">;
  madeImages: Pick<MadeImages, keyof MadeImages>;
  uploads: Pick<Uploads, "receive">;
}

type Change = (tree: Tree, signal: AbortSignal) => Promise<unknown>;

/** The images that one build reads and makes. They are all its project's, and count against its quota. */
export class Workshop {
  readonly #watcher;

  constructor(
    private readonly needs: BuildNeeds,
    private readonly project: string,
    /** It has the rights of whoever asked for the build. */
    readonly connection: Connection,
    readonly signal: AbortSignal,
  ) {
    this.#watcher = { signal, onProgress() {} };
  }

  async own(digest: string): Promise<StoredImage | undefined> {
    const isOwn = this.needs.journal.read.of(this.project).projects.hasImage(digest);
    return isOwn ? this.needs.images.get(digest) : undefined;
  }

  async context(digest: string): Promise<StoredImage> {
    const image = await this.own(digest);
    if (image) return image;
    throw invalid(
      'The build\'s context is not on the node. "barista gc" may have removed it. Try again.',
    );
  }

  async pull(image: string, ifMissing: boolean): Promise<StoredImage> {
    const pulled = await perform(this.connection, "pullImage", { image, ifMissing }, this.#watcher);
    return required(await this.needs.images.get(pulled.image?.digest ?? ""), "the pulled image");
  }

  async storeFiles(tar: AsyncIterable<Uint8Array>): Promise<StoredImage> {
    const { uploads, madeImages, journal } = this.needs;
    checkDiskIsLeft(journal.read, this.project);
    const path = await uploads.receive(tar, this.signal);
    return this.#claim(
      await madeImages.fromArchive(this.project, path, this.#watcher).finally(() => remove(path)),
    );
  }

  /** Gives the files as `change` leaves them. `key` must have all that decides what it does. */
  async *derive(
    parent: StoredImage | undefined,
    key: unknown,
    change?: Change,
  ): Events<StoredImage> {
    const digest = digestFor(this.project, parent?.digest, key);
    const known = await this.own(digest);
    if (known) yield { case: "cached", value: true };
    return known ?? this.make(parent, digest, change);
  }

  async make(
    parent: StoredImage | undefined,
    digest: string,
    change?: Change,
  ): Promise<StoredImage> {
    checkDiskIsLeft(this.needs.journal.read, this.project);
    const made = { digest, config: EMPTY_CONFIG, isBuildCache: true };
    return this.#claim(
      await this.needs.madeImages.derive(parent, made, this.#watcher, async (tree, { signal }) =>
        change?.(tree, signal),
      ),
    );
  }

  /** Lends work an image with these files that a sandbox can run. */
  async *withRunnable<T>(
    image: StoredImage,
    work: (runnable: StoredImage) => Events<T>,
  ): Events<T> {
    if (!image.isBuildCache) return yield* work(image);
    const made = {
      digest: digestFor(newId()),
      config: EMPTY_CONFIG,
      isBuildCache: true,
      copyOf: image.digest,
    };
    const copy = await this.#claim(await this.needs.madeImages.derive(image, made, this.#watcher));
    try {
      return yield* work(copy);
    } finally {
      await perform(this.connection, "removeImage", { image: copy.digest }).catch(() => {});
    }
  }

  /** For a step whose result can differ each time. */
  cached(key: string): Promise<StoredImage | undefined> {
    return this.own(this.needs.journal.read.of(this.project).projects.cachedStep(key) ?? "");
  }

  cache(key: string, { digest }: StoredImage): Promise<void> {
    return this.needs.journal.commit((tx) => tx.projects.cacheStep(this.project, key, digest));
  }

  checkStillThere(image: StoredImage): Promise<void> {
    return this.needs.madeImages.checkStillThere(image);
  }

  async publish(
    { files, config }: BuiltStage,
    name: string,
  ): Promise<Pick<OciImageRef, "image" | "digest">> {
    const { journal, madeImages } = this.needs;
    const digest = digestFor(this.project, files.digest, config);
    const image = await this.#claim(
      await madeImages.derive(files, { digest, config }, this.#watcher),
    );
    const ref = madeImageRef(name, digest);
    await journal.commit((tx) => tx.nameImage(this.project, name, ref));
    await this.checkStillThere(image);
    return ref;
  }

  async #claim(image: StoredImage): Promise<StoredImage> {
    const { journal } = this.needs;
    const claim = { ...image, project: this.project };
    if (journal.read.of(this.project).projects.hasImage(image.digest)) return image;
    try {
      checkImageFits(journal.read, claim);
    } catch (error) {
      const isAnothers = journal.read.projects
        .imageClaims()
        .some((it) => it.digest === image.digest);
      if (!isAnothers) await this.needs.images.remove(image.digest);
      throw error;
    }
    await journal.commit((tx) => tx.projects.claimImage(claim));
    return image;
  }
}
