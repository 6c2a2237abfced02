import { EventEmitter, once } from "node:events";
import { mkdir, open, stat, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { Turns } from "../core/turns.js";
import type { Size } from "../gen/barista/node/v1alpha1/node_pb.js";
import { namesIn, remove, unlessMissing } from "../host/files.js";
import { sizeOf } from "../host/space.js";

const SEGMENT_BYTES = 1 << 20;
/** The older segments go once there is this much without them. */
export const KEPT_BYTES = 8 << 20;
const MAX_SEGMENTS = 256;
const READ_BYTES = 256 << 10;

/**
 * A file named `v1_POSITION_OFFSET`. It begins at POSITION in all that the instance has logged, and
 * at OFFSET by the guest's count. So the names are the whole index, and a crash cannot tear it.
 */
interface Segment {
  position: number;
  offset: number;
  sizeBytes: number;
}

export interface Output {
  /** By the guest's count, which begins anew at a boot and goes back at a rollback. */
  offset: bigint;
  output: Uint8Array;
}

/** The latest output of each instance's workload, in a folder for each. Nothing here is synced. */
export class LogStore {
  readonly #appended = new EventEmitter().setMaxListeners(0);
  readonly #writers = new Turns();

  constructor(private readonly dir: string) {}

  /** Stores what `source` gives from the offset that is wanted next. Calls for one instance take turns. */
  record(instanceId: string, source: (offset: bigint) => AsyncIterable<Output>): Promise<void> {
    return this.#writers.take(instanceId, async () => {
      const segments = await this.#segments(instanceId);
      for await (const { offset, output } of source(BigInt(nextOffset(segments)))) {
        if (output.length > 0) await this.#append(instanceId, segments, Number(offset), output);
      }
    });
  }

  /**
   * Begins a fork's log after what its parent has logged. An agent that is asked for more than it has
   * ever sent goes on from what it has sent, and the fork's memory knows how much that is.
   */
  skipEarlierOutput(instanceId: string): Promise<void> {
    return this.#writers.take(instanceId, async () => {
      await mkdir(join(this.dir, instanceId), { recursive: true, mode: 0o700 });
      const empty = { position: 0, offset: Number.MAX_SAFE_INTEGER, sizeBytes: 0 };
      await writeFile(this.#path(instanceId, empty), "", { mode: 0o600 });
    });
  }

  /** The log from its oldest byte. While `goesOn` holds at the end, it waits for more. */
  async *read(instanceId: string, goesOn: () => boolean, signal: AbortSignal) {
    for (let position = 0; ; ) {
      const looked = new AbortController();
      const until = { signal: AbortSignal.any([signal, looked.signal]) };
      const more = once(this.#appended, instanceId, until).catch(() => {});
      try {
        const waits = goesOn();
        for (const segment of await this.#segments(instanceId)) {
          position = Math.max(position, segment.position);
          for await (const data of this.#readFrom(instanceId, segment, position)) {
            position += data.length;
            yield data;
          }
        }
        if (!waits) return;
        await more;
        signal.throwIfAborted();
      } finally {
        looked.abort();
      }
    }
  }

  /** Has those who wait for more ask `goesOn` again. */
  wakeReaders(instanceId: string): void {
    this.#appended.emit(instanceId);
  }

  remove(instanceId: string): Promise<void> {
    return this.#writers.take(instanceId, () => remove(join(this.dir, instanceId)));
  }

  size(): Promise<Size> {
    return sizeOf(this.dir);
  }

  async #append(instanceId: string, segments: Segment[], offset: number, output: Uint8Array) {
    const droppedBytes = offset - nextOffset(segments);
    const note = Buffer.from(droppedBytes > 0 ? `\n[${droppedBytes} bytes were dropped]\n` : "");
    let last = segments.at(-1);
    if (!last || droppedBytes !== 0 || last.sizeBytes >= SEGMENT_BYTES) {
      const position = last ? last.position + last.sizeBytes : 0;
      if (last?.sizeBytes === 0) await this.#drop(instanceId, segments.splice(-1));
      last = { position, offset: offset - note.length, sizeBytes: 0 };
      segments.push(last);
      await mkdir(join(this.dir, instanceId), { recursive: true, mode: 0o700 });
      const needed = segments.findLastIndex((it) => position - it.position >= KEPT_BYTES);
      const spare = Math.max(needed, segments.length - MAX_SEGMENTS);
      await this.#drop(instanceId, segments.splice(0, spare));
    }
    const file = await open(this.#path(instanceId, last), "a", 0o600);
    await file.appendFile(Buffer.concat([note, output])).finally(() => file.close());
    last.sizeBytes += note.length + output.length;
    this.wakeReaders(instanceId);
  }

  async *#readFrom(instanceId: string, segment: Segment, position: number) {
    const [start, end] = [position - segment.position, segment.sizeBytes - 1];
    // A segment may be dropped under a slow reader.
    const file = start <= end && (await unlessMissing(open(this.#path(instanceId, segment))));
    if (file)
      yield* file.createReadStream({
        start,
        end,
        highWaterMark: READ_BYTES,
      }) as AsyncIterable<Buffer>;
  }

  async #segments(instanceId: string): Promise<Segment[]> {
    const segments: Segment[] = [];
    for (const name of await namesIn(join(this.dir, instanceId))) {
      const [, position, offset] = /^v1_(\d+)_(-?\d+)$/.exec(name) ?? [];
      const found = position && (await unlessMissing(stat(join(this.dir, instanceId, name))));
      if (found)
        segments.push({
          position: Number(position),
          offset: Number(offset),
          sizeBytes: found.size,
        });
    }
    return segments.sort((a, b) => a.position - b.position);
  }

  async #drop(instanceId: string, segments: Segment[]): Promise<void> {
    for (const segment of segments) await remove(this.#path(instanceId, segment));
  }

  #path(instanceId: string, { position, offset }: Segment): string {
    return join(this.dir, instanceId, `v1_${position}_${offset}`);
  }
}

function nextOffset(segments: Segment[]): number {
  const last = segments.at(-1);
  return last ? last.offset + last.sizeBytes : 0;
}
