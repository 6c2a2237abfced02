import { setImmediate } from "node:timers/promises";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { CHUNK_BYTES } from "../../core/chunks.js";
import { CONFIRM_EVERY_BYTES, INPUT_WINDOW_BYTES } from "../../core/command-windows.js";
import { invalid } from "../../core/errors.js";
import { Wakeup } from "../../core/wakeup.js";
import type { ExecFrame, ExecFrameSchema } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { statusError } from "../errors.js";
import type { Client, Command } from "./command.js";
import type { Reader } from "./output-buffer.js";

type Reply = MessageInitShape<typeof ExecFrameSchema>["frame"];

/** Connects one Exec stream to a command. */
export class Attachment {
  readonly #wakeup = new Wakeup();
  readonly #reader: Reader;
  /** Set once the stream may neither read nor write any more. */
  #failure: unknown;
  #hasDetached = false;
  #hasSentExit = false;
  #clientHasClosed = false;

  constructor(
    private readonly command: Command,
    private readonly client: Client,
    private readonly askedOffset: number,
    streamBroken: AbortSignal,
  ) {
    const { output } = command;
    this.#reader = output.open(askedOffset, this.#wakeup.wake, CHUNK_BYTES);
    output.confirm(this.#reader.offset);
    output.keepUnconfirmed(command.detachable);
    client.stream?.end();
    const superseded = () => statusError(Code.Canceled, "The client has attached again.");
    client.stream = { end: () => this.#fail(superseded()), wake: this.#wakeup.wake };
    // A generator that is stuck on a dead stream never reaches its `finally`, so this cleans up.
    streamBroken.addEventListener("abort", () => this.#fail(streamBroken.reason));
  }

  /** Acts on the client's frames, in the background. */
  listen(frames: AsyncIterator<ExecFrame>): void {
    this.#receive(frames).catch((error) => this.#fail(error));
  }

  async *replies(): AsyncGenerator<Reply> {
    const { command, client } = this;
    const { detachable, output, pty } = command;
    let reportedBytes = 0;
    try {
      if (detachable) {
        const { offset } = this.#reader;
        const value = {
          outputOffset: BigInt(offset),
          droppedBytes: BigInt(offset - this.askedOffset),
          inputOffset: BigInt(client.receivedBytes),
          pty,
          pid: command.child.pid,
        };
        yield { case: "attached", value };
      }
      while (!this.#failure && !this.#hasDetached && !this.#hasSentExit) {
        const unreportedBytes = detachable ? client.takenBytes - reportedBytes : 0;
        const chunk = unreportedBytes < CONFIRM_EVERY_BYTES && this.#reader.take();
        if (chunk) {
          if (!detachable) output.confirm(chunk.offset);
          yield { case: chunk.channel, value: chunk.data };
        } else if (unreportedBytes > 0) {
          // Even one byte is reported, or the client would send it again after a rollback.
          reportedBytes = client.takenBytes;
          yield { case: "inputTaken", value: BigInt(reportedBytes) };
        } else if (output.ended) {
          this.#hasSentExit = true;
          command.collected ||= !detachable;
          yield { case: "exit", value: await command.child.ended };
        } else {
          await this.#wakeup.wait();
        }
      }
    } finally {
      this.#reader.close();
    }
    while (detachable && !this.#failure && !this.#clientHasClosed) await this.#wakeup.wait();
    if (this.#failure) throw this.#failure;
  }

  async #receive(frames: AsyncIterator<ExecFrame>): Promise<void> {
    const { command, client } = this;
    for (let next = await frames.next(); !next.done; next = await frames.next()) {
      if (this.#failure) return;
      const { frame } = next.value;
      if (frame.case !== "stdin") {
        this.#handle(frame);
        continue;
      }
      const { length } = frame.value;
      client.receivedBytes += length;
      // The input may still be waiting when the next frame overwrites this one.
      const taking = command.feed(Buffer.from(frame.value)).then(() => {
        client.takenBytes += length;
        client.stream?.wake();
      });
      // Within the window, frames go on being read, since a confirmation may be behind this input.
      if (client.receivedBytes - client.takenBytes > INPUT_WINDOW_BYTES) await taking;
    }
    // A broken stream ends its frames just as a half-close does, and says so a moment later.
    await setImmediate();
    if (!command.detachable && !this.#failure) this.#endInput();
    this.#clientHasClosed = true;
    this.#wakeup.wake();
  }

  #handle(frame: ExecFrame["frame"]): void {
    const { command } = this;
    const { output } = command;
    if (frame.case === "start" || frame.case === "attach") {
      throw invalid("An Exec takes only one `start` or `attach` frame.");
    }
    if (frame.case === "resize") command.child.resize(frame.value);
    if (!command.detachable) return;
    if (frame.case === "endInput") this.#endInput();
    if (frame.case === "outputTaken") {
      const offset = Math.min(Number(frame.value), this.#reader.offset);
      output.confirm(Math.max(offset, output.confirmedOffset));
      command.collected ||= this.#hasSentExit && offset === output.endOffset;
    }
    if (frame.case === "detach") {
      this.#hasDetached = true;
      this.#reader.close();
      command.forgetClient();
      this.#wakeup.wake();
    }
  }

  #endInput(): void {
    if (!this.client.hasEndedInput) void this.command.feed();
    this.client.hasEndedInput = true;
  }

  #fail(reason: unknown): void {
    if (!this.#failure && !this.#hasSentExit) this.command.awaitClient();
    this.#failure ??= reason;
    this.#reader.close();
    this.#wakeup.wake();
  }
}
