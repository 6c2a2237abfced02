export type Channel = "stdout" | "stderr";

export interface Chunk {
  channel: Channel;
  /** How many bytes came before it, on both channels together. */
  offset: number;
  data: Buffer;
}

/** A place in the output. Nothing from there on is dropped until it is closed. */
export interface Reader {
  readonly offset: number;
  /**
   * What follows on one channel, or `undefined` if there is nothing just now. The chunk's bytes stay
   * valid only until the next call.
   */
  take(): Chunk | undefined;
  close(): void;
}

/** Small writes are joined up to this size, so that bookkeeping does not outweigh them. */
const JOIN_BYTES = 4096;
const MAX_CHUNKS = 4096;
/** How much confirmed output is kept for a client that comes later. */
const SCROLLBACK_BYTES = 64 << 10;

/**
 * The latest output of one process, by offset. Beyond its limit it drops the oldest chunks, except
 * those that a client still needs; then it is full, and the writer should wait.
 */
export class OutputBuffer {
  /** Called when a buffer that was full has room again. */
  onRoom = () => {};
  endOffset = 0;
  /** The furthest that any reader has come. */
  takenOffset = 0;
  confirmedOffset = 0;
  ended = false;
  readonly #chunks: Chunk[] = [];
  readonly #readers = new Map<Reader, () => void>();
  #keepsUnconfirmed = false;

  constructor(private readonly limitBytes: number) {}

  get heldBytes(): number {
    return this.endOffset - (this.#chunks[0]?.offset ?? this.endOffset);
  }

  get full(): boolean {
    return this.heldBytes > this.limitBytes || this.#chunks.length > MAX_CHUNKS;
  }

  get readerCount(): number {
    return this.#readers.size;
  }

  append(channel: Channel, data: Buffer): void {
    const last = this.#chunks.at(-1);
    if (last?.channel === channel && last.data.length + data.length <= JOIN_BYTES) {
      last.data = Buffer.concat([last.data, data]);
    } else {
      this.#chunks.push({ channel, offset: this.endOffset, data });
    }
    this.endOffset += data.length;
    this.#trim();
    for (const onMore of this.#readers.values()) onMore();
  }

  end(): void {
    this.ended = true;
    for (const onMore of this.#readers.values()) onMore();
  }

  /** A client has the output up to here, so it need not be kept. */
  confirm(offset: number): void {
    this.confirmedOffset = Math.min(offset, this.endOffset);
    this.#trim();
  }

  /** Whether output is kept until it is confirmed, or only until the open readers have taken it. */
  keepUnconfirmed(keeps: boolean): void {
    this.#keepsUnconfirmed = keeps;
    this.#trim();
  }

  /** Frees the output of a process that has ended. */
  clear(): void {
    this.#chunks.length = 0;
  }

  /**
   * Opens a reader at the offset, or at the oldest byte held. `onMore` also announces the end. The
   * reader takes at most `takeBytes` at a time.
   */
  open(wanted: number, onMore: () => void, takeBytes = 128 << 10): Reader {
    let room = Buffer.alloc(0);
    const reader = {
      offset: Math.max(wanted, this.endOffset - this.heldBytes),
      take: () => {
        const waitingBytes = Math.min(this.endOffset - reader.offset, takeBytes);
        if (waitingBytes > room.length) {
          room = Buffer.allocUnsafeSlow(Math.min(2 * waitingBytes, takeBytes));
        }
        const chunk = this.#copyFrom(reader.offset, room);
        reader.offset += chunk?.data.length ?? 0;
        this.takenOffset = Math.max(this.takenOffset, reader.offset);
        this.#trim();
        return chunk;
      },
      close: () => {
        this.#readers.delete(reader);
        this.#trim();
      },
    };
    this.#readers.set(reader, onMore);
    return reader;
  }

  #copyFrom(offset: number, room: Buffer): Chunk | undefined {
    let at = this.#chunks.findLastIndex((chunk) => chunk.offset <= offset);
    const first = this.#chunks[at];
    if (!first || offset >= this.endOffset) return undefined;
    const { channel } = first;
    let bytes = first.data.copy(room, 0, offset - first.offset);
    for (let next = this.#chunks[++at]; next?.channel === channel; next = this.#chunks[++at]) {
      if (bytes === room.length) break;
      bytes += next.data.copy(room, bytes);
    }
    return { channel, offset, data: room.subarray(0, bytes) };
  }

  #trim(): void {
    const wasFull = this.full;
    const neededOffset = Math.min(
      this.#keepsUnconfirmed ? this.confirmedOffset : Number.POSITIVE_INFINITY,
      ...Array.from(this.#readers.keys(), ({ offset }) => offset),
    );
    for (let oldest = this.#chunks[0]; oldest; oldest = this.#chunks[0]) {
      const end = oldest.offset + oldest.data.length;
      if (end > neededOffset || !(this.full || end + SCROLLBACK_BYTES <= this.confirmedOffset))
        break;
      this.#chunks.shift();
    }
    if (wasFull && !this.full) this.onRoom();
  }
}
