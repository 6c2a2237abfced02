// Image archives that clients send from their own machines.
import { createWriteStream } from "node:fs";
import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import { pipeline } from "node:stream/promises";
import { BaristaError, invalid } from "../core/errors.js";
import { newId } from "../core/ids.js";
import { asArchive } from "../core/image-source.js";
import { remove } from "../host/files.js";
import { run } from "../host/programs.js";
import { abortBeforeDiskFills } from "./disk-room.js";
import type { ImageStore, PullOptions, StoredImage } from "./image-store.js";

const MAX_GIB = 64;
const LIST_TIMEOUT_MS = 600_000;

export class Uploads {
  constructor(
    private readonly dir: string,
    private readonly claimedBytes: () => number,
  ) {}

  /** Removes what an earlier node left. A pull that was reading one of those fails. */
  clear(): Promise<void> {
    return remove(this.dir);
  }

  /** Stores an archive, and gives its path. The caller removes it. */
  async receive(chunks: AsyncIterable<Uint8Array>, signal: AbortSignal): Promise<string> {
    await mkdir(this.dir, { recursive: true, mode: 0o700 });
    const path = join(this.dir, newId());
    try {
      await abortBeforeDiskFills(this.dir, this.claimedBytes, (noRoom) =>
        pipeline(bounded(chunks), createWriteStream(path), {
          signal: AbortSignal.any([signal, noRoom]),
        }).catch((error) => Promise.reject(noRoom.aborted ? noRoom.reason : error)),
      );
      return path;
    } catch (error) {
      await remove(path);
      throw error;
    }
  }
}

/** `name` is the local form under which the client knows the archive. */
export async function pullUpload(
  images: Pick<ImageStore, "pull">,
  name: string,
  path: string,
  options: PullOptions,
): Promise<StoredImage> {
  const archive = asArchive(name, path);
  const renamed = (text: string) =>
    text.replaceAll(archive, () => name).replaceAll(path, "the upload");
  const onProgress = (text: string) => options.onProgress(renamed(text));
  try {
    if (archive.startsWith("oci")) await checkHasNoLinks(path, options.signal);
    return await images.pull(archive, { ...options, onProgress, checkSource: undefined });
  } catch (caught) {
    const { reason, message, code } = BaristaError.from(caught);
    throw new BaristaError(reason, renamed(message), { code });
  }
}

/** skopeo unpacks an OCI archive and follows its links, which could lead to the host's own files. */
async function checkHasNoLinks(path: string, signal: AbortSignal): Promise<void> {
  const options = { signal, timeoutMs: LIST_TIMEOUT_MS };
  const listing = await run(
    "tar",
    ["--list", "--verbose", "--ignore-zeros", "--file", path],
    options,
  ).catch(() => {
    signal.throwIfAborted();
    throw invalid("What was sent is not a whole tar archive. Check the file, and send it again.");
  });
  if (/^[^d-]/m.test(listing.trimEnd()))
    throw invalid(
      "The archive holds a link or a special file. An OCI layout has only files and folders.",
    );
}

async function* bounded(chunks: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
  let bytes = 0;
  for await (const chunk of chunks) {
    bytes += chunk.length;
    if (bytes > MAX_GIB * 2 ** 30)
      throw invalid(`An archive has at most ${MAX_GIB} GiB. Use a registry.`);
    yield chunk;
  }
}
