import type { MessageInitShape } from "@bufbuild/protobuf";
import type { ExecFrameSchema } from "../gen/barista/node/v1alpha1/processes_pb.js";

type Frame = MessageInitShape<typeof ExecFrameSchema>["frame"];

/** The frames that a command's client has yet to send, in order. */
export class Outbox {
  readonly #waiting: Frame[] = [];
  #closed = false;
  #wake?: () => void;
  #onEmpty?: () => void;

  /** Whether the transport has yet to take some frame. */
  get isSending(): boolean {
    return this.#waiting.length > 0;
  }

  add(frame: Frame): void {
    if (this.#closed) return;
    this.#waiting.push(frame);
    this.#wake?.();
  }

  /** Calls back once everything so far has been sent. One caller may wait at a time. */
  whenEmpty(callback: () => void): void {
    if (this.isSending) this.#onEmpty = callback;
    else callback();
  }

  /** Ends the client's half of the stream after the frames that are waiting. */
  close(): void {
    this.#closed = true;
    this.#wake?.();
  }

  async *frames(): AsyncGenerator<{ frame: Frame }> {
    while (this.isSending || !this.#closed) {
      if (!this.isSending) {
        await new Promise<void>((resolve) => {
          this.#wake = resolve;
        });
        continue;
      }
      yield { frame: this.#waiting[0] };
      this.#waiting.shift();
      const onEmpty = this.#onEmpty;
      if (onEmpty && !this.isSending) {
        this.#onEmpty = undefined;
        onEmpty();
      }
    }
  }
}
