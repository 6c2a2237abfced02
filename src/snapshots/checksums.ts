import type { BigIntStats } from "node:fs";
import { open, stat } from "node:fs/promises";
import { join } from "node:path";
import { crc32 } from "node:zlib";
import { Turns } from "../core/turns.js";
import type { SnapshotFile } from "../gen/barista/journal/v1/journal_pb.js";
import { unlessMissing } from "../host/files.js";
import { checkLength } from "./manifest.js";
import { Damage } from "./pages/framing.js";

const CHUNK_BYTES = 2 << 20;
/** Enough for ten thousand images. A file that is forgotten is only read once more. */
const MAX_TRUSTED_FILES = 40_000;

/** A quick check reads only the files that are not trusted. */
export type Depth = "quick" | "thorough";

/** Is awaited between the pieces of a long read. It may wait, or throw to end the read. */
export type Throttle = () => Promise<void>;

/**
 * Takes and checks the checksums of files. A file that this process has written or verified is
 * trusted from then on, under all of its names, until it is written to or fails a thorough check.
 */
export class Checksums {
  /** The oldest comes first. */
  readonly #trusted = new Set<string>();
  readonly #turns = new Turns();

  async trust(path: string): Promise<void> {
    this.#trust(identityOf(await stat(path, { bigint: true })));
  }

  async isTrusted(path: string): Promise<boolean> {
    const found = await unlessMissing(stat(path, { bigint: true }));
    return !!found && this.#trusted.has(identityOf(found));
  }

  /** The checksum of a file that has none yet, and so is taken to be right. */
  async take(path: string, throttle?: Throttle): Promise<number> {
    const identity = identityOf(await stat(path, { bigint: true }));
    const sum = await checksum(path, throttle);
    this.#trust(identity);
    return sum;
  }

  /** Throws Damage if the file is not as its manifest says. */
  async check(
    file: SnapshotFile,
    folder: string,
    depth: Depth,
    throttle?: Throttle,
  ): Promise<void> {
    const identity = identityOf(await checkLength(file, folder));
    if (file.crc32 === undefined) return;
    const verify = async () => {
      if (depth === "quick" && this.#trusted.has(identity)) return;
      const sum = await checksum(join(folder, file.name), throttle);
      if (sum === file.crc32) return this.#trust(identity);
      this.#trusted.delete(identity);
      throw new Damage(`${file.name} does not match its checksum`);
    };
    // Many forks of one snapshot read it once. None of them waits for work in the background.
    await (depth === "quick" && !throttle ? this.#turns.take(identity, verify) : verify());
  }

  #trust(identity: string): void {
    this.#trusted.delete(identity);
    this.#trusted.add(identity);
    if (this.#trusted.size <= MAX_TRUSTED_FILES) return;
    const [oldest = ""] = this.#trusted;
    this.#trusted.delete(oldest);
  }
}

function identityOf({ dev, ino, birthtimeNs, size, mtimeNs }: BigIntStats): string {
  return [dev, ino, birthtimeNs, size, mtimeNs].join();
}

/** Two buffers take turns, so that one is read into while the other is summed. */
async function checksum(path: string, throttle?: Throttle): Promise<number> {
  const file = await open(path, "r");
  try {
    const read = (buffer: Buffer) => file.read(buffer, 0, CHUNK_BYTES, null);
    let spare: Buffer = Buffer.allocUnsafe(CHUNK_BYTES);
    let reading = read(Buffer.allocUnsafe(CHUNK_BYTES));
    for (let sum = 0; ; ) {
      const { buffer, bytesRead } = await reading;
      if (bytesRead === 0) return sum;
      await throttle?.();
      reading = read(spare);
      sum = crc32(buffer.subarray(0, bytesRead), sum);
      spare = buffer;
    }
  } finally {
    await file.close();
  }
}
