export type Channel = "stdout" | "stderr";

export interface Chunk {
  channel: Channel;
  /** How many bytes came before it, on both channels together. */
  offset: number;
  data: Buffer;
}

/** Small writes are joined up to this size, so that bookkeeping does not outweigh them. */
const JOIN_BYTES = 4096;
const MAX_CHUNKS = 4096;

/**
 * The latest output of one process, by offset. Beyond its limit it drops the oldest chunks, except
 * those that an attached reader has yet to take; then it is full, and the writer should wait.
 */
export class OutputBuffer {
  /** Called when a buffer that was full has room again. */
  onRoom = () => {};
  readonly #limitBytes: number;
  readonly #chunks: Chunk[] = [];
  readonly #readers = new Set<{ offset: number; wake: () => void }>();
  #endOffset = 0;
  #ended = false;

  constructor(limitBytes: number) {
    this.#limitBytes = limitBytes;
  }

  get endOffset(): number {
    return this.#endOffset;
  }

  get full(): boolean {
    const heldBytes = this.#endOffset - (this.#chunks[0]?.offset ?? this.#endOffset);
    return heldBytes > this.#limitBytes || this.#chunks.length > MAX_CHUNKS;
  }

  append(channel: Channel, data: Buffer): void {
    const last = this.#chunks.at(-1);
    if (last?.channel === channel && last.data.length + data.length <= JOIN_BYTES) {
      last.data = Buffer.concat([last.data, data]);
    } else {
      this.#chunks.push({ channel, offset: this.#endOffset, data });
    }
    this.#endOffset += data.length;
    this.#trim();
    for (const reader of this.#readers) reader.wake();
  }

  end(): void {
    this.#ended = true;
    for (const reader of this.#readers) reader.wake();
  }

  /** Frees output that nobody will ask for again. */
  clear(): void {
    this.#chunks.length = 0;
  }

  /** Yields all from `offset`, or from the oldest byte held, until the end or the abort. */
  async *read(offset: number, signal: AbortSignal): AsyncGenerator<Chunk> {
    const reader = { offset, wake: () => {} };
    // A consumer that is stuck on a dead stream never comes back, so the abort itself detaches.
    const detach = () => {
      this.#readers.delete(reader);
      this.#makeRoom();
      reader.wake();
    };
    this.#readers.add(reader);
    signal.addEventListener("abort", detach);
    try {
      while (!signal.aborted) {
        const chunk = this.#chunkAt(reader.offset);
        if (chunk) {
          reader.offset = chunk.offset + chunk.data.length;
          this.#makeRoom();
          yield chunk;
        } else if (this.#ended) {
          return;
        } else {
          await new Promise<void>((resolve) => {
            reader.wake = resolve;
          });
        }
      }
    } finally {
      signal.removeEventListener("abort", detach);
      detach();
    }
  }

  #chunkAt(wanted: number): Chunk | undefined {
    const chunk = this.#chunks.find(({ offset, data }) => offset + data.length > wanted);
    if (!chunk) return undefined;
    const offset = Math.max(wanted, chunk.offset);
    return { channel: chunk.channel, offset, data: chunk.data.subarray(offset - chunk.offset) };
  }

  #makeRoom(): void {
    if (!this.full) return;
    this.#trim();
    if (!this.full) this.onRoom();
  }

  #trim(): void {
    const takenOffset = Math.min(...Array.from(this.#readers, ({ offset }) => offset));
    while (this.full && (this.#chunks[1]?.offset ?? this.#endOffset) <= takenOffset) {
      this.#chunks.shift();
    }
  }
}
