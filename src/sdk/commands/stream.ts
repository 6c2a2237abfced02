import type { MessageInitShape } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { anyOf } from "../../client/aborts.js";
import type { Connection } from "../../client/connection.js";
import { noteChunk } from "../../core/bulk-heap.js";
import { CONFIRM_EVERY_BYTES, CONFIRM_EVERY_FRAMES } from "../../core/command-windows.js";
import { BaristaError } from "../../core/errors.js";
import { Wakeup } from "../../core/wakeup.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { ExecFrameSchema, ExitStatus } from "../../gen/barista/node/v1alpha1/processes_pb.js";
import type { ExecAttached } from "../../gen/barista/types/v1alpha1/types_pb.js";
import type { CommandInput } from "./input.js";

export type Frame = MessageInitShape<typeof ExecFrameSchema>["frame"];

export interface TerminalSize {
  rows: number;
  cols: number;
}

/** What a client knows of its command. It outlasts each stream. */
export interface CommandState {
  readonly input: CommandInput;
  /** How much output the client has. Unset until it has first been attached. */
  outputOffset?: number;
  /** Identifies the boot in which the start was first confirmed. Until it is set, nothing has started. */
  incarnation?: string;
  size?: TerminalSize;
  exit?: ExitStatus;
  isLeaving: boolean;
  onAttached(attached: ExecAttached): void;
  /** Resolves when there is room for more. */
  onOutput(channel: "stdout" | "stderr", data: Uint8Array): Promise<void>;
}

/** One Exec call for a detachable command. */
export class CommandStream {
  isAttached = false;
  /** The client has ended it on purpose, and will go on with another. */
  wasWithdrawn = false;
  readonly #hangUp = new AbortController();
  readonly #wakeup = new Wakeup();
  /** Call this after any change to the state. */
  readonly wake = this.#wakeup.wake;
  #isOver = false;
  #owesConfirmation = false;
  #unconfirmed = { bytes: 0, frames: 0 };

  constructor(private readonly state: CommandState) {}

  /** Resolves when the node ends the stream. */
  async run(connection: Connection, opening: Frame, stop: AbortSignal): Promise<void> {
    const { state } = this;
    const signal = anyOf(stop, this.#hangUp.signal);
    try {
      for await (const { frame } of connection.rpc.exec(this.#frames(opening), { signal })) {
        if (frame.case === "starting") {
          state.incarnation = frame.value;
          this.#owesConfirmation = true;
        }
        if (frame.case === "attached") this.#onAttached(frame.value);
        if (frame.case === "inputTaken") state.input.confirm(Number(frame.value));
        // What comes after the client has left is not confirmed, so the next client gets it.
        if (frame.case === "exit" && !state.isLeaving) state.exit = frame.value;
        if ((frame.case === "stdout" || frame.case === "stderr") && !state.isLeaving) {
          state.outputOffset = (state.outputOffset ?? 0) + frame.value.length;
          this.#unconfirmed.bytes += frame.value.length;
          this.#unconfirmed.frames++;
          noteChunk(frame.value);
          await state.onOutput(frame.case, frame.value);
        }
        this.wake();
      }
    } catch (error) {
      this.#hangUp.abort();
      throw error;
    } finally {
      this.#isOver = true;
      this.wake();
    }
  }

  /** Gives up a stream that is still waiting to be attached. */
  withdraw(): void {
    this.wasWithdrawn = true;
    this.#hangUp.abort();
  }

  #onAttached(attached: ExecAttached): void {
    const { state } = this;
    if (!state.input.resumeAt(Number(attached.inputOffset))) {
      const message =
        "The command has lost input that it had taken, as after a rollback. Attach anew.";
      throw new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.DataLoss });
    }
    state.outputOffset = Number(attached.outputOffset);
    this.isAttached = true;
    state.onAttached(attached);
  }

  async *#frames(opening: Frame): AsyncGenerator<{ frame: Frame }> {
    const { state } = this;
    const { input } = state;
    const confirmation = () => {
      this.#unconfirmed = { bytes: 0, frames: 0 };
      return { frame: { case: "outputTaken", value: BigInt(state.outputOffset ?? 0) } } as const;
    };
    yield { frame: opening };
    while (!this.isAttached && !this.#isOver) {
      if (this.#owesConfirmation) {
        this.#owesConfirmation = false;
        yield { frame: { case: "startConfirmed", value: true } };
      } else {
        await this.#wakeup.wait();
      }
    }

    let sentSize: TerminalSize | undefined;
    let hasSentEnd = false;
    while (!this.#isOver && !state.exit) {
      const { bytes, frames } = this.#unconfirmed;
      if (bytes >= CONFIRM_EVERY_BYTES || frames >= CONFIRM_EVERY_FRAMES) {
        yield confirmation();
      } else if (state.size && state.size !== sentSize) {
        sentSize = state.size;
        yield { frame: { case: "resize", value: sentSize } };
      } else {
        const data = input.next();
        if (data) {
          noteChunk(data);
          yield { frame: { case: "stdin", value: data } };
        } else if (input.ended && input.isAllSent && !hasSentEnd) {
          hasSentEnd = true;
          yield { frame: { case: "endInput", value: true } };
        } else if (state.isLeaving) {
          break;
        } else {
          await this.#wakeup.wait();
        }
      }
    }
    if (this.#isOver) return;
    // Both halves close in the ordinary way, because HTTP/2 servers drop a client that resets many streams.
    yield confirmation();
    if (!state.exit) yield { frame: { case: "detach", value: true } };
  }
}
