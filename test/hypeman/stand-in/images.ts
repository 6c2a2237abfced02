import { mkdir } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import type { Image } from "@onkernel/hypeman/resources/images";
import { z } from "zod";
import { messageOf } from "../../../src/core/errors.js";
import { parseImageSource, type RegistrySource } from "../../../src/core/image-source.js";
import { ImageStore, type StoredImage } from "../../../src/images/image-store.js";
import { filtered, newId, now, parse, type Tags, tagsSchema } from "./fields.js";
import { download, PLATFORM, resolve } from "./pull.js";
import { badRequest, NO_CONTENT, notFound, type Routes, reply } from "./route.js";
import { type Switches, take } from "./switches.js";

/** Unpacking is most of the cost of an image, so all stand-ins share the result. */
const store = new ImageStore(
  join(tmpdir(), `barista-test-images-${process.getuid?.()}`, "unpacked"),
);

/** How long a create waits for an image that it has to pull. */
const PULL_PATIENCE_MS = 5000;

const pullSchema = z.object({
  name: z.string(),
  tags: tagsSchema.default({}),
  credentials: z.object({ username: z.string(), password: z.string() }).partial().optional(),
});

interface Entry {
  image: Image;
  /** `REPOSITORY@DIGEST`. */
  pinned: string;
  stored?: StoredImage;
  converted?: Promise<void>;
}

/** Where an image's content is: a reference `oci:DIR:TAG`, with the digest there if it is known. */
type Fetch = () => Promise<{ layout: string; digest?: string }>;

export class Images {
  /** Each image is here by digest at once, and by tag only when it is ready. */
  readonly #byName = new Map<string, Entry>();
  readonly #conversions: Promise<void>[] = [];
  readonly #closing = new AbortController();

  constructor(
    private readonly dir: string,
    private readonly switches: Switches,
  ) {}

  readonly routes: Routes = {
    "POST /images": async ({ body }) => {
      const { name, tags, credentials } = parse(pullSchema, body);
      const login = credentials?.username && `${credentials.username}:${credentials.password}`;
      return reply((await this.#pull(name, tags, login)).image, 202);
    },
    "GET /images": ({ query }) => {
      const all = [...new Set(this.#byName.values())].map(({ image }) => image);
      return reply(filtered(all, query));
    },
    "GET /images/*": (_, name) => reply(this.#find(name).image),
    "DELETE /images/*": (_, name) => {
      const entry = this.#find(name);
      const names = [...this.#byName.keys()].filter((key) => this.#byName.get(key) === entry);
      // An image goes with its last tag.
      const keepsTags = !name.includes("@") && names.length > 2;
      for (const key of keepsTags ? [keyOf(name)] : names) this.#byName.delete(key);
      return NO_CONTENT;
    },
  };

  /** Names a ready image by its digest. One that is unknown is pulled. */
  async pin(name: string): Promise<string> {
    let entry = this.#byName.get(keyOf(name));
    if (!entry) {
      entry = await this.#pull(name, {});
      await Promise.race([
        entry.converted,
        setTimeout(PULL_PATIENCE_MS, undefined, { ref: false }),
      ]);
    }
    if (!entry.stored) throw badRequest(`the image is ${entry.image.status}`, "image_not_ready");
    return entry.pinned;
  }

  unpacked(pinned: string): StoredImage {
    const { stored } = this.#find(pinned);
    if (!stored) throw notFound("image");
    return stored;
  }

  /** Records an image as pending, and makes it ready in the background. */
  add(name: string, digest: string, tags: Tags, fetch: Fetch): Entry {
    const key = keyOf(name);
    const pinned = `${sourceOf(name).repository}@${digest}`;
    let entry = this.#byName.get(pinned);
    if (!entry || entry.image.status === "failed") {
      const image: Image = { name: key, digest, tags, status: "pending", created_at: now() };
      entry = { image, pinned };
      entry.converted = this.#convert(entry, fetch);
      this.#conversions.push(entry.converted);
      this.#byName.set(pinned, entry);
    }
    const added = entry;
    added.converted?.then(() => {
      if (added.stored && !key.includes("@")) this.#byName.set(key, added);
    });
    return added;
  }

  async close(): Promise<void> {
    this.#closing.abort();
    await Promise.all(this.#conversions);
  }

  #find(name: string): Entry {
    const entry = this.#byName.get(keyOf(name));
    if (!entry) throw notFound("image");
    return entry;
  }

  async #pull(name: string, tags: Tags, login?: string): Promise<Entry> {
    const source = sourceOf(name);
    const digest = await resolve(source, login);
    const pinned = `${source.repository}@${digest}`;
    return this.add(source.digest ? pinned : name, digest, tags, async () => {
      await mkdir(this.dir, { recursive: true });
      const layout = `oci:${join(this.dir, newId())}:image`;
      await download(pinned, layout, this.#closing.signal, login);
      return { layout };
    });
  }

  async #convert(entry: Entry, fetch: Fetch): Promise<void> {
    const { image } = entry;
    try {
      await setTimeout(this.switches.settleMs);
      image.status = "pulling";
      const { layout, digest } = await fetch();
      image.status = "converting";
      if (take(this.switches, "failNextConversion")) throw new Error("");
      entry.stored = await store.pull(layout, {
        digest,
        signal: this.#closing.signal,
        onProgress() {},
      });
      const { entrypoint, cmd, env, workdir } = entry.stored.config;
      Object.assign(image, {
        ...{ entrypoint, cmd, env },
        status: "ready",
        platform: PLATFORM,
        working_dir: workdir,
        size_bytes: entry.stored.sizeBytes,
      } satisfies Partial<Image>);
    } catch (error) {
      image.status = "failed";
      image.error = messageOf(error) || null;
    }
  }
}

function sourceOf(name: string): RegistrySource {
  try {
    const source = parseImageSource(name);
    if (source.kind === "registry") return source;
  } catch {}
  throw badRequest(`${name} is not the name of an image`, "invalid_name");
}

/** The full form of a name, as Docker completes it. */
function keyOf(name: string): string {
  const source = sourceOf(name);
  return source.digest ? `${source.repository}@${source.digest}` : source.name;
}
