import { createHash } from "node:crypto";
import { createReadStream, createWriteStream, existsSync } from "node:fs";
import { mkdir, mkdtemp, rename, stat } from "node:fs/promises";
import { dirname, join } from "node:path";
import { pipeline } from "node:stream/promises";
import { CHUNK_BYTES } from "../core/chunks.js";
import { newId } from "../core/ids.js";
import { Turns } from "../core/turns.js";
import type { Capsule, CapsuleObject } from "../gen/barista/node/v1alpha1/node_pb.js";
import { namesIn, remove, renameDurably, syncPath } from "../host/files.js";
import { abortBeforeDiskFills } from "../images/disk-room.js";
import { hashOfFile } from "../images/layout.js";
import type { CapsuleRecord } from "../journal/records.js";
import { damaged } from "./manifest.js";

type Content = Pick<CapsuleObject, "digest" | "length">;

export type Keep = (record: CapsuleRecord) => unknown;

const nameOf = (digest: string) => digest.replace("sha256:", "");

/** A capsule's folder before it has its name. */
export class Draft {
  constructor(
    readonly folder: string,
    /** It also aborts before the node's disk is full. */
    readonly signal: AbortSignal,
  ) {}

  pathOf({ digest }: Content): string {
    return join(this.folder, nameOf(digest));
  }

  async add(chunks: AsyncIterable<Uint8Array> | Iterable<Uint8Array>): Promise<Content> {
    const [path, hash] = [join(this.folder, newId()), createHash("sha256")];
    let length = 0n;
    async function* counted() {
      for await (const chunk of chunks) {
        hash.update(chunk);
        length += BigInt(chunk.length);
        yield chunk;
      }
    }
    await pipeline(counted, createWriteStream(path, { mode: 0o600, flush: true }), {
      signal: this.signal,
    });
    const content = { digest: `sha256:${hash.digest("hex")}`, length };
    await rename(path, this.pathOf(content));
    return content;
  }

  /** For a file that has been written into the folder. */
  async takeFile(path: string): Promise<Content> {
    const [hash, { size }] = await Promise.all([
      hashOfFile(path),
      stat(path, { bigint: true }),
      syncPath(path),
    ]);
    const content = { digest: `sha256:${hash}`, length: size };
    await rename(path, this.pathOf(content));
    return content;
  }

  addFile(path: string): Promise<Content> {
    return this.add(createReadStream(path, { highWaterMark: 16 * CHUNK_BYTES }));
  }
}

/** A folder for each capsule, with a file for each object, named by its digest. The journal has the manifests. */
export class CapsuleStore {
  /** The same capsule may be sent again while it is being removed. */
  readonly #turns = new Turns();

  constructor(
    private readonly dir: string,
    private readonly claimedBytes: () => number,
  ) {}

  /** Stores what `fill` adds, under the id of the record that it gives, once `keep` has taken that. A failure leaves nothing. */
  async add(
    signal: AbortSignal,
    fill: (draft: Draft) => Promise<CapsuleRecord>,
    keep: Keep,
  ): Promise<CapsuleRecord> {
    return this.withScratch(signal, async (draft, either) => {
      const record = await fill(new Draft(draft, either));
      const folder = this.#folderOf(record.capsule);
      await syncPath(draft);
      await this.#turns.take(folder, async () => {
        const isNew = !existsSync(folder);
        if (isNew) await renameDurably(draft, folder).then(() => syncPath(dirname(this.dir)));
        try {
          await keep(record);
        } catch (error) {
          if (isNew) await remove(folder);
          throw error;
        }
      });
      return record;
    });
  }

  /** Lends work an empty folder, and a signal that also aborts before the node's disk is full. */
  async withScratch<T>(
    signal: AbortSignal,
    work: (folder: string, signal: AbortSignal) => Promise<T>,
  ) {
    await mkdir(this.dir, { recursive: true, mode: 0o700 });
    const folder = await mkdtemp(join(this.dir, "draft-"));
    return abortBeforeDiskFills(this.dir, this.claimedBytes, (noRoom) =>
      work(folder, AbortSignal.any([signal, noRoom])).catch((error) =>
        Promise.reject(noRoom.aborted ? noRoom.reason : error),
      ),
    ).finally(() => remove(folder));
  }

  pathOf(capsule: Capsule, { digest }: Content): string {
    return join(this.#folderOf(capsule), nameOf(digest));
  }

  /** The files may have been lying here for long. */
  async verify({ capsule }: CapsuleRecord): Promise<void> {
    for (const object of capsule.manifest.objects) {
      const hash = await hashOfFile(this.pathOf(capsule, object)).catch(() => "");
      if (hash !== nameOf(object.digest))
        throw damaged(`the node's copy of ${object.digest} has changed`);
    }
  }

  remove(capsule: Pick<Capsule, "project" | "capsuleId">, isBack: () => boolean): Promise<void> {
    const folder = this.#folderOf(capsule);
    return this.#turns.take(folder, async () => (isBack() ? undefined : remove(folder)));
  }

  /** Removes what a crash has left. Call it before any capsule is made. */
  async keepOnly(capsules: Capsule[]): Promise<void> {
    const kept = new Set(capsules.map((capsule) => this.#folderOf(capsule)));
    for (const name of await namesIn(this.dir))
      if (!kept.has(join(this.dir, name))) await remove(join(this.dir, name));
  }

  #folderOf({ project, capsuleId }: Pick<Capsule, "project" | "capsuleId">): string {
    return join(this.dir, `${project}.${nameOf(capsuleId)}`);
  }
}
