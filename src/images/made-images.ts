// The images that the node makes itself. The steps of a build share unchanged files by hard link, so
// nothing may write to a file that is there. An image that a guest runs has files of its own, because gzip
// and others refuse a file that has a further link.
import { createHash } from "node:crypto";
import { mkdir } from "node:fs/promises";
import { BaristaError, invalid, messageOf } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { run } from "../host/programs.js";
import { applyChanges, type DiskFiles } from "./apply-changes.js";
import { abortBeforeDiskFills } from "./disk-room.js";
import { type FetchContext, unpackLayout } from "./fetch-image.js";
import { EMPTY_CONFIG } from "./image-config.js";
import type { ImageStore, StoredImage } from "./image-store.js";
import { hashOfFile, writeLayout } from "./layout.js";
import type { Watcher } from "./shared-work.js";
import { TransferFailure } from "./transfer.js";
import { Tree } from "./tree.js";

const COPY_TIMEOUT_MS = 3_600_000;

export type NewImage = Pick<StoredImage, "digest" | "config" | "isBuildCache" | "copyOf">;

/** Such an image has no manifest until it is pushed. These parts must stand for one content alone. */
export function digestFor(...parts: unknown[]): string {
  return `sha256:${createHash("sha256")
    .update(JSON.stringify(["made", ...parts]))
    .digest("hex")}`;
}

export class MadeImages {
  constructor(private readonly images: Pick<ImageStore, "get" | "add">) {}

  /** Makes an image of a parent's files, or of none, as `change` leaves them. One that is there is kept. */
  async derive(
    parent: StoredImage | undefined,
    { digest, config, isBuildCache, copyOf }: NewImage,
    watcher: Watcher,
    change: (tree: Tree, context: FetchContext) => Promise<unknown> = async () => {},
  ): Promise<StoredImage> {
    const present = await this.images.get(digest);
    if (present) return present;
    return this.images.add(digest, watcher, async (rootfs, context) => {
      const making = abortBeforeDiskFills(context.workDir, context.claimedBytes, async (noRoom) => {
        const signal = AbortSignal.any([context.signal, noRoom]);
        const options = { signal, timeoutMs: COPY_TIMEOUT_MS };
        const how = isBuildCache && !copyOf && parent?.isBuildCache ? "--link" : "--reflink=auto";
        if (parent) await run("cp", ["--archive", how, parent.rootfs, rootfs], options);
        else await mkdir(rootfs, 0o755);
        await change(new Tree(rootfs), { ...context, signal });
      });
      await making.finally(() => this.checkStillThere(parent));
      return { config, isBuildCache, copyOf, parent };
    });
  }

  async commit(parent: StoredImage, files: DiskFiles, made: NewImage, watcher: Watcher) {
    const original = (await this.images.get(parent.copyOf ?? "")) ?? parent;
    return this.derive(original, made, watcher, (tree, context) =>
      applyChanges(files, tree, parent.config.env, context),
    );
  }

  /** The same archive gives a project the same image. */
  async fromArchive(project: string, tar: string, watcher: Watcher): Promise<StoredImage> {
    const digest = digestFor("files", project, await hashOfFile(tar));
    return this.unpack(tar, { digest, config: EMPTY_CONFIG, isBuildCache: true }, watcher);
  }

  /** Makes an image of the files in a tar archive, which may be hostile. One that is there is kept. */
  async unpack(tar: string, { digest, ...made }: NewImage, watcher: Watcher): Promise<StoredImage> {
    const present = await this.images.get(digest);
    if (present) return present;
    return this.images.add(digest, watcher, async (rootfs, context) => {
      await writeLayout(context.workDir, tar, EMPTY_CONFIG);
      await unpackLayout("the archive", rootfs, context).catch((error) => {
        if (!(error instanceof TransferFailure)) throw error;
        throw invalid(`The tar archive cannot be unpacked (${messageOf(error)}). Check the file.`);
      });
      return made;
    });
  }

  /** What was read of an image that has been removed meanwhile may be only a part of it. */
  async checkStillThere(image: StoredImage | undefined): Promise<void> {
    if (!image || (await this.images.get(image.digest))) return;
    const message = `The image ${image.digest} was removed meanwhile, as by "barista gc". Try again.`;
    throw new BaristaError(ErrorReason.TEMPLATE_NOT_FOUND, message);
  }
}
