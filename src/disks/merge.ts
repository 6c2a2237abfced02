// Reads an instance's layers, while it runs or not, and writes several of them anew as one.
import { type FileHandle, open } from "node:fs/promises";
import { join } from "node:path";
import { setImmediate } from "node:timers/promises";
import { allEnded } from "../core/all-ended.js";
import { required } from "../core/required.js";
import {
  BLOCK_BYTES,
  combined,
  EMPTY_PAGE,
  mapBytes,
  PAGE_BYTES,
  pageOffset,
  REGION_BLOCKS,
  regionCount,
  setBit,
} from "./block-map.js";
import { type Chain, layersOf } from "./chain.js";
import type { LayerUse } from "./merge-plan.js";
import { StoredLayer } from "./stored-layer.js";

const CHUNK_BYTES = 1 << 20;
/** A sync of much more would hold up the journal's, and with that every operation. */
const SYNC_EVERY_BYTES = 32 << 20;
const ZERO_BLOCK = Buffer.alloc(BLOCK_BYTES);

/** What one sealed layer holds of one region, and what the layers above it hold. */
interface Part {
  layer: StoredLayer;
  index: number;
  held: Buffer;
  above: Buffer;
}

const visibleIn = ({ held, above }: Part) => combined(held, above, (a, b) => a & ~b);
const hiddenIn = ({ held, above }: Part) => combined(held, above, (a, b) => a & b);
const either = (a: Buffer, b: Buffer) => combined(a, b, (x, y) => x | y);

/**
 * The layers of a chain, open. The top may be written meanwhile. Its map only gains bits, so what it
 * is once seen to hide stays hidden.
 */
export class OpenChain {
  readonly #layers: StoredLayer[] = [];

  private constructor(
    private readonly chain: Chain,
    private readonly signal: AbortSignal,
  ) {}

  static async with<T>(
    folder: string,
    chain: Chain,
    signal: AbortSignal,
    work: (opened: OpenChain) => Promise<T>,
  ): Promise<T> {
    const opened = new OpenChain(chain, signal);
    try {
      for (const name of layersOf(chain)) {
        opened.#layers.push(await StoredLayer.open(join(folder, name), chain.sizeBytes));
      }
      return await work(opened);
    } finally {
      await allEnded(opened.#layers.map(({ file }) => file.close()));
    }
  }

  /** The use of each sealed layer, the lowest first. */
  async measure(): Promise<LayerUse[]> {
    const uses: LayerUse[] = [];
    for (const { file } of this.#layers.slice(0, this.chain.sealed.length)) {
      const { blocks, nlink } = await file.stat();
      uses.push({ bytes: blocks * 512, hiddenBytes: 0, isShared: nlink > 1 });
    }
    for await (const [region, parts] of this.#regions([0, uses.length])) {
      for (const part of parts.filter(({ above }) => above !== EMPTY_PAGE)) {
        const use = required(uses[part.index], "a layer's use");
        use.hiddenBytes += bytesIn(part.layer.dataIn(region, hiddenIn(part)));
      }
    }
    return uses;
  }

  /** The most that a merge of these layers takes. */
  async mergedBytes(range: [number, number]): Promise<number> {
    let bytes = mapBytes(this.chain.sizeBytes);
    for await (const [region, parts] of this.#regions(range)) {
      for (const part of parts) bytes += bytesIn(part.layer.dataIn(region, visibleIn(part)));
    }
    return bytes;
  }

  /** Writes a durable layer with what can still be seen of these. */
  async merge(range: [number, number], path: string): Promise<void> {
    const { sizeBytes } = this.chain;
    const file = await open(path, "wx", 0o600);
    try {
      await file.truncate(sizeBytes + mapBytes(sizeBytes));
      const copier = new Copier(file, this.signal);
      for await (const [region, parts] of this.#regions(range)) {
        let page: Buffer = Buffer.alloc(PAGE_BYTES);
        for (const part of parts) {
          const visible = visibleIn(part);
          for (const [start, end] of part.layer.dataIn(region, visible)) {
            await copier.copy(part.layer, start, end, page);
          }
          // Zeros must go on hiding the lower layers, if there are any.
          if (range[0] > 0) page = either(page, visible);
        }
        if (!page.equals(EMPTY_PAGE)) await copier.write(page, pageOffset(sizeBytes, region));
      }
      await file.sync();
    } finally {
      await file.close();
    }
  }

  /** For each region, what the layers in the range hold of it. */
  async *#regions([first, end]: [number, number]): AsyncGenerator<[number, Part[]]> {
    const highestFirst = [...this.#layers.entries()].slice(first).reverse();
    for (let region = 0; region < regionCount(this.chain.sizeBytes); region++) {
      await setImmediate();
      this.signal.throwIfAborted();
      const parts: Part[] = [];
      let above: Buffer = EMPTY_PAGE;
      for (const [index, layer] of highestFirst) {
        const held = await layer.page(region);
        if (held === EMPTY_PAGE) continue;
        if (index < end) parts.push({ layer, index, held, above });
        above = above === EMPTY_PAGE ? held : either(above, held);
      }
      yield [region, parts];
    }
  }
}

class Copier {
  readonly #chunk = Buffer.allocUnsafe(CHUNK_BYTES);
  #unsyncedBytes = 0;

  constructor(
    private readonly file: FileHandle,
    private readonly signal: AbortSignal,
  ) {}

  /** Copies those blocks of one region that are not zeros, and sets their bits in its page. */
  async copy(from: StoredLayer, start: number, end: number, page: Buffer): Promise<void> {
    for (let offset = start; offset < end; offset += CHUNK_BYTES) {
      this.signal.throwIfAborted();
      const chunk = await from.read(offset, this.#chunk.subarray(0, end - offset));
      const hasData = (at: number) =>
        at < chunk.length && !chunk.subarray(at, at + BLOCK_BYTES).equals(ZERO_BLOCK);
      for (let at = 0; at < chunk.length; at += BLOCK_BYTES) {
        const first = at;
        for (; hasData(at); at += BLOCK_BYTES) {
          setBit(page, ((offset + at) / BLOCK_BYTES) % REGION_BLOCKS);
        }
        await this.write(chunk.subarray(first, at), offset + first);
      }
    }
  }

  async write(data: Buffer, offset: number): Promise<void> {
    for (let at = 0; at < data.length; ) {
      at += (await this.file.write(data, at, data.length - at, offset + at)).bytesWritten;
    }
    this.#unsyncedBytes += data.length;
    if (this.#unsyncedBytes < SYNC_EVERY_BYTES) return;
    this.#unsyncedBytes = 0;
    await this.file.datasync();
  }
}

function bytesIn(stretches: Iterable<[number, number]>): number {
  let bytes = 0;
  for (const [start, end] of stretches) bytes += end - start;
  return bytes;
}
