import { z } from "zod";
import { BaristaError } from "../../core/errors.js";
import { parseImageSource } from "../../core/image-source.js";
import { required } from "../../core/required.js";
import type { ImageStore } from "../../images/image-store.js";
import { SharedWork } from "../../images/shared-work.js";
import type { Sandbox } from "../runtime.js";
import { inScratch } from "../scratch.js";
import { ifPresent, path } from "./api.js";
import type { Owner } from "./owner.js";
import { pollFor } from "./poll.js";
import { push } from "./push.js";

const LISTED_TIMEOUT_MS = 5 * 60_000;
const READY_TIMEOUT_MS = 60 * 60_000;

const imageSchema = z.object({
  name: z.string(),
  status: z.string(),
  error: z.string().nullish(),
});

/** The daemon's copies of the node's images. */
export class Images {
  readonly #uploads = new SharedWork<string>();
  readonly #repository: string;

  constructor(
    private readonly owner: Owner,
    private readonly store: ImageStore,
    private readonly scratchDir: string,
  ) {
    this.#repository = `barista/${owner.name("images")}`;
  }

  /** Returns the daemon's name for the image, once a VM can boot from it. `known` is an earlier answer. */
  ensure(sandbox: Sandbox, known: string | undefined, signal: AbortSignal): Promise<string> {
    const { imageName, imageDigest } = sandbox;
    return this.#uploads.join(imageDigest, { signal, onProgress() {} }, async ({ signal }) => {
      const tag = imageDigest.replace(":", "-");
      const repository = repositoryOf(imageName);
      const pinned = repository && `${repository}@${imageDigest}`;
      for (const name of [known, pinned, `${this.#repository}:${tag}`]) {
        if (name && (await this.#find(name))?.status === "ready") return name;
      }
      // The node's copy serves where the daemon has no login for the registry, or no way to it.
      const pulled = pinned && (await this.#pull(pinned, signal).catch(() => undefined));
      return pulled || this.#push(imageDigest, tag, signal);
    });
  }

  /** Removes what was pushed of images that the node no longer has. What the daemon pulled is its own. */
  async removeUnused(): Promise<void> {
    const { api } = this.owner;
    for (const { name } of await api.read(z.array(imageSchema), "/images")) {
      const tag = name.split(`${this.#repository}:`)[1];
      if (!tag || (await this.store.get(tag.replace("-", ":")))) continue;
      await api.delete(path`/images/${name}`);
    }
  }

  #find(name: string) {
    return ifPresent(this.owner.api.read(imageSchema, path`/images/${name}`));
  }

  async #pull(pinned: string, signal: AbortSignal): Promise<string> {
    const call = { method: "POST", json: { name: pinned }, signal } as const;
    return this.#untilReady((await this.owner.api.read(imageSchema, "/images", call)).name, signal);
  }

  async #push(imageDigest: string, tag: string, signal: AbortSignal): Promise<string> {
    const { rootfs } = required(await this.store.get(imageDigest), "the instance's image");
    const repository = this.#repository;
    const digest = await inScratch(this.scratchDir, (workDir) =>
      push(this.owner.api, { rootfs, repository, tag, workDir, signal }),
    ).catch((caught) => {
      const { reason, message } = BaristaError.from(caught);
      const advice = "An image in a registry that hypeman can pull from needs no push.";
      throw new BaristaError(reason, `The image could not be pushed: ${message} ${advice}`);
    });
    return this.#untilReady(`${repository}@${digest}`, signal);
  }

  async #untilReady(name: string, signal: AbortSignal): Promise<string> {
    const read = () => this.#find(name);
    await pollFor(read, Boolean, LISTED_TIMEOUT_MS, signal);
    const hasEnded = (status = "failed") => status === "ready" || status === "failed";
    const image = await pollFor(read, (it) => hasEnded(it?.status), READY_TIMEOUT_MS, signal);
    if (image?.status === "ready") return name;
    const cause =
      image?.error || "It names no cause, as when its host lacks mkfs.erofs or mkfs.ext4";
    throw new Error(`hypeman's copy of the image is ${image?.status ?? "missing"}. ${cause}.`);
  }
}

/** An image's name is only a label, and may not parse. */
function repositoryOf(imageName: string): string | undefined {
  try {
    const source = parseImageSource(imageName);
    return source.kind === "registry" ? source.repository : undefined;
  } catch {
    return undefined;
  }
}
