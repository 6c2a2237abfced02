import { INPUT_WINDOW_BYTES } from "../../core/command-windows.js";

const MAX_FRAME_BYTES = 128 << 10;

/** A command's input, kept until the command has taken it, since a stream may break at any byte. */
export class CommandInput {
  ended = false;
  /** How much the current stream has sent. */
  sentOffset = 0;
  #takenOffset = 0;
  #endOffset = 0;
  #chunks: { offset: number; data: Buffer }[] = [];
  #onRoom?: () => void;

  get isAllSent(): boolean {
    return this.sentOffset === this.#endOffset;
  }

  get isAllTaken(): boolean {
    return this.#takenOffset === this.#endOffset;
  }

  /** Calls back once there is room for more. The writer may then reuse its buffer, so it is copied. */
  add(data: Buffer, onRoom: () => void): void {
    for (let at = 0; at < data.length; at += MAX_FRAME_BYTES) {
      const part = Buffer.from(data.subarray(at, at + MAX_FRAME_BYTES));
      this.#chunks.push({ offset: this.#endOffset, data: part });
      this.#endOffset += part.length;
    }
    this.#onRoom = onRoom;
    this.#offerRoom();
  }

  /** The next bytes to send, if there are any and the window is open. */
  next(): Buffer | undefined {
    const chunk = this.#chunks.findLast(({ offset }) => offset <= this.sentOffset);
    const data = chunk?.data.subarray(this.sentOffset - chunk.offset);
    if (!data?.length) return undefined;
    if (this.sentOffset + data.length - this.#takenOffset > INPUT_WINDOW_BYTES) return undefined;
    this.sentOffset += data.length;
    return data;
  }

  confirm(takenOffset: number): void {
    this.#takenOffset = Math.max(this.#takenOffset, takenOffset);
    this.#chunks = this.#chunks.filter(({ offset, data }) => offset + data.length > takenOffset);
    this.#offerRoom();
  }

  /** Continues from the guest's offset. Returns false if that is outside the input that is still held. */
  resumeAt(offset: number): boolean {
    this.sentOffset = offset;
    return offset >= this.#takenOffset && offset <= this.#endOffset;
  }

  #offerRoom(): void {
    if (this.#endOffset - this.#takenOffset >= INPUT_WINDOW_BYTES) return;
    const onRoom = this.#onRoom;
    this.#onRoom = undefined;
    onRoom?.();
  }
}
