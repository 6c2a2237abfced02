import { randomUUID } from "node:crypto";
import { existsSync } from "node:fs";
import { link, mkdir, mkdtemp, rename, writeFile } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { BaristaError, hasErrno, invalid } from "../core/errors.js";
import {
  type ImageSource,
  isDigest,
  parseImageSource,
  type RegistrySource,
} from "../core/image-source.js";
import { required } from "../core/required.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import {
  namesIn,
  readIfPresent,
  remove,
  renameDurably,
  syncPath,
  unlessMissing,
} from "../host/files.js";
import { run } from "../host/programs.js";
import { sizeOf, syncFileSystem } from "../host/space.js";
import { abortBeforeDiskFills } from "./disk-room.js";
import { type FetchContext, fetchConfig, fetchImage, resolveDigest } from "./fetch-image.js";
import type { ImageConfig } from "./image-config.js";
import { explainPullFailure, wrongDigest } from "./pull-errors.js";
import { pushImage } from "./push-image.js";
import { SharedWork, type Watcher } from "./shared-work.js";

const FORMAT_VERSION = 1;
const METADATA_FILE = "image.json";
const PACKED_DIR = "packed";
const UNFINISHED_PREFIX = "unfinished-";
const DISK_TIMEOUT_MS = 600_000;

export interface StoredImage {
  digest: string;
  /** The path of the unpacked files. Nothing may write there. */
  rootfs: string;
  /** The space that the files take on disk. */
  sizeBytes: number;
  config: ImageConfig;
  /** It is a build's context or step. Its size is only what it adds to the image that it was made of. */
  isBuildCache?: boolean;
  /** It is a passing copy, for a sandbox to run, of the step with this digest. */
  copyOf?: string;
}

export type ListedImage = Pick<StoredImage, "digest" | "sizeBytes" | "isBuildCache">;

export interface PullOptions extends Watcher {
  /** The pull gives exactly this content, or fails. Empty or absent means whatever the name has. */
  digest?: string;
  /**
   * Who asks, unless they may have every image. Neither a digest nor a manifest must be enough to get
   * another project's, so one that is not theirs yet is fetched whole, even if the store has it.
   */
  claimant?: { project: string; has(digest: string): boolean };
  /** Uses none of the host's logins. */
  isAnonymous?: boolean;
  /** Throws if the source may not be read. */
  checkSource?(source: ImageSource): Promise<void>;
}

export type Packer = (rootfs: string, path: string, signal: AbortSignal) => Promise<unknown>;

export type Filler = (
  rootfs: string,
  context: FetchContext,
) => Promise<Pick<StoredImage, "config" | "isBuildCache" | "copyOf"> & { parent?: StoredImage }>;

interface Metadata extends Pick<StoredImage, "sizeBytes" | "config" | "isBuildCache" | "copyOf"> {
  formatVersion: number;
}

/** Unpacked images, in one folder for each digest. A folder is either complete or absent. */
export class ImageStore {
  readonly #dir: string;
  readonly #stallMs: number;
  readonly #pulls = new SharedWork<StoredImage>();
  readonly #packs = new SharedWork<string>();
  /** The removals that are under way, by digest. */
  readonly #removals = new Map<string, Promise<unknown>>();

  /**
   * A pull fails when it has moved no data for `stallMs`, by default two minutes. It leaves
   * `claimedBytes` of the disk's free space to the node's other work.
   */
  constructor(
    dir: string,
    stallMs = 120_000,
    private readonly claimedBytes = () => 0,
  ) {
    this.#dir = resolve(dir);
    this.#stallMs = stallMs;
  }

  /** Makes an image present. With a digest that is present already, the source need not answer. */
  async pull(image: string, options: PullOptions): Promise<StoredImage> {
    const source = parseImageSource(image);
    const wanted = wantedDigest(source, options.digest);
    const { claimant } = options;
    const isTheirs = (digest: string) => claimant?.has(digest) ?? true;
    const present = wanted && isTheirs(wanted) && (await this.get(wanted));
    if (present) return this.#withStopSignal(source, present, options).catch(() => present);
    await options.checkSource?.(source);
    try {
      const digest = await this.#inWorkDir(options, (context) =>
        resolveDigest(source, wanted, context),
      );
      const work = isTheirs(digest) ? digest : `${claimant?.project} ${digest}`;
      return await this.#pulls.join(work, options, async (all) => {
        const stored = isTheirs(digest) && (await this.get(digest));
        const shared = { signal: all.signal, onProgress: (text: string) => all.onProgress(text) };
        if (stored) return this.#withStopSignal(source, stored, { ...options, ...shared });
        return this.#inWorkDir({ ...options, ...shared }, (context) =>
          this.#add(digest, context, async (rootfs) => {
            const config = await fetchImage(source, digest, rootfs, context);
            context.onProgress(`Saving ${source.name}`);
            return { config };
          }),
        );
      });
    } catch (error) {
      throw explainPullFailure(source, error);
    }
  }

  async get(digest: string): Promise<StoredImage | undefined> {
    if (!isDigest(digest)) return undefined;
    await this.#removals.get(digest);
    const folder = this.#folderOf(digest);
    const text = await readIfPresent(join(folder, METADATA_FILE));
    if (text === undefined) return undefined;
    const { formatVersion, ...metadata }: Metadata = JSON.parse(text);
    if (formatVersion !== FORMAT_VERSION) {
      throw new BaristaError(
        ErrorReason.CAPABILITY_MISSING,
        `The image in ${folder} has format ${formatVersion}, and this version of Barista reads ` +
          `format ${FORMAT_VERSION}. Upgrade Barista.`,
      );
    }
    return { ...metadata, digest, rootfs: join(folder, "rootfs") };
  }

  /** Stores an image that is made here. `fill` makes the folder of its files. */
  add(digest: string, watcher: Watcher, fill: Filler): Promise<StoredImage> {
    return this.#inWorkDir(watcher, (context) => this.#add(digest, context, fill));
  }

  /** Gives the digest that the image has in the registry. */
  async push(digest: string, destination: RegistrySource, options: PullOptions): Promise<string> {
    await options.checkSource?.(destination);
    const image = required(await this.get(digest), "the image to push");
    return this.#inWorkDir(options, (context) => pushImage(image, destination, context));
  }

  /**
   * Gives the path of the image in another form, which `pack` writes the first time. That file never
   * changes, since a guest's saved memory knows where things lie in it.
   */
  async packed(digest: string, name: string, signal: AbortSignal, pack: Packer): Promise<string> {
    const image = required(await this.get(digest), "the instance's image");
    const path = this.packedPath(digest, name);
    return this.#packs.join(path, { signal, onProgress() {} }, async (all) => {
      if (existsSync(path)) return path;
      await this.#inWorkDir(all, async ({ workDir }) => {
        const draft = join(workDir, name);
        await abortBeforeDiskFills(workDir, this.claimedBytes, (noRoom) =>
          pack(image.rootfs, draft, AbortSignal.any([all.signal, noRoom])),
        );
        await Promise.all([syncPath(draft), mkdir(dirname(path), { recursive: true })]);
        // An aborted job for the same file may have just finished it, and a rename would replace that.
        await link(draft, path).catch(
          (error) => hasErrno(error, "EEXIST") || Promise.reject(error),
        );
        await Promise.all([syncPath(dirname(path)), syncPath(this.#folderOf(digest))]);
      });
      return path;
    });
  }

  packedPath(digest: string, name: string): string {
    return join(this.#folderOf(digest), PACKED_DIR, name);
  }

  /** The other forms of the image that have been written. */
  packedNames(digest: string): Promise<string[]> {
    return namesIn(join(this.#folderOf(digest), PACKED_DIR));
  }

  /** An image that cannot be read is listed with no size, so that it can still be removed. */
  async list(): Promise<ListedImage[]> {
    const digests = (await namesIn(this.#dir)).sort().map((name) => name.replace("-", ":"));
    const images = await Promise.all(
      digests.map(async (digest) => {
        const image = await this.get(digest).catch(() => ({ digest, sizeBytes: 0 }));
        const packed = sizeOf(join(this.#folderOf(digest), PACKED_DIR));
        const packedBytes = await packed.then(
          (size) => Number(size.allocatedBytes),
          () => 0,
        );
        return image && { ...image, sizeBytes: image.sizeBytes + packedBytes };
      }),
    );
    return images.filter((image) => image !== undefined);
  }

  /**
   * Removes an image, if it is there. The caller knows that no instance uses it. From the moment of
   * this call, `get` does not give it out.
   */
  async remove(digest: string): Promise<void> {
    if (!isDigest(digest)) return;
    // The name goes first, so that a crash cannot leave half an image under it. It takes no new
    // folder, for which a full disk would have no room.
    const trash = join(this.#dir, UNFINISHED_PREFIX + randomUUID());
    const moving = unlessMissing(rename(this.#folderOf(digest), trash));
    const moved = Promise.allSettled([this.#removals.get(digest), moving]);
    this.#removals.set(digest, moved);
    await moved;
    if (this.#removals.get(digest) === moved) this.#removals.delete(digest);
    await moving;
    await unlessMissing(syncPath(this.#dir));
    await remove(trash);
  }

  /** Removes what a crash left of pulls and removals. Call it before starting either. */
  async clearUnfinished(): Promise<void> {
    for (const name of await namesIn(this.#dir)) {
      if (name.startsWith(UNFINISHED_PREFIX)) await remove(join(this.#dir, name));
    }
  }

  async #add(digest: string, context: FetchContext, fill: Filler): Promise<StoredImage> {
    const draft = join(context.workDir, "image");
    await mkdir(draft, { mode: 0o700 });
    const { parent, ...made } = await fill(join(draft, "rootfs"), context);

    // du counts a file under the first path that has it.
    const paths = [...(made.isBuildCache && parent?.isBuildCache ? [parent.rootfs] : []), draft];
    const limits = { signal: context.signal, timeoutMs: DISK_TIMEOUT_MS };
    const sizes = (await run("du", ["-sB1", ...paths], limits)).trim().split("\n");
    const sizeBytes = Number.parseInt(sizes.at(-1) ?? "", 10);
    const metadata: Metadata = { formatVersion: FORMAT_VERSION, sizeBytes, ...made };
    await writeFile(join(draft, METADATA_FILE), JSON.stringify(metadata));
    await syncFileSystem(draft);

    const folder = this.#folderOf(digest);
    await renameDurably(draft, folder).catch((error) => {
      // Another project has it, or an aborted pull of the same image has just finished it.
      if (!hasErrno(error, "ENOTEMPTY")) throw error;
    });
    return { digest, rootfs: join(folder, "rootfs"), sizeBytes, ...made };
  }

  /** Release 0.1.0 stored images without their stop signal, which only their source still has. */
  async #withStopSignal(source: ImageSource, image: StoredImage, watcher: PullOptions) {
    if (image.config.stopSignal !== undefined) return image;
    await watcher.checkSource?.(source);
    const { digest, sizeBytes } = image;
    return this.#inWorkDir(watcher, async (context) => {
      const { stopSignal } = await fetchConfig(source, digest, context);
      const config = { ...image.config, stopSignal };
      const metadata: Metadata = { formatVersion: FORMAT_VERSION, sizeBytes, config };
      const draft = join(context.workDir, METADATA_FILE);
      await writeFile(draft, JSON.stringify(metadata), { flush: true });
      // The image may have been removed meanwhile.
      await unlessMissing(renameDurably(draft, join(this.#folderOf(digest), METADATA_FILE)));
      return { ...image, config };
    });
  }

  async #inWorkDir<T>(
    watcher: PullOptions,
    work: (context: FetchContext) => Promise<T>,
  ): Promise<T> {
    // Images hold setuid programs, which the host's other users must not reach.
    await mkdir(this.#dir, { recursive: true, mode: 0o700 });
    const workDir = await mkdtemp(join(this.#dir, UNFINISHED_PREFIX));
    try {
      const onProgress = (text: string) => watcher.onProgress(text);
      const [{ signal, isAnonymous }, { claimedBytes }] = [watcher, this];
      return await work({
        workDir,
        stallMs: this.#stallMs,
        signal,
        onProgress,
        claimedBytes,
        isAnonymous,
      });
    } finally {
      await remove(workDir);
    }
  }

  /** A colon would split the path in overlayfs's list of layers. */
  #folderOf(digest: string): string {
    return join(this.#dir, digest.replace(":", "-"));
  }
}

function wantedDigest(source: ImageSource, given: string | undefined): string | undefined {
  if (given && !isDigest(given)) {
    throw invalid(
      `"${given}" is not a digest. Give "sha256:" and 64 lower-case hexadecimal digits.`,
    );
  }
  const inName = source.kind === "registry" ? source.digest : undefined;
  if (given && inName && given !== inName) throw wrongDigest(source, inName, given);
  return given || inName;
}
