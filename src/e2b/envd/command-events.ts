// Turns the frames of a detachable command into E2B's events.
import { constants } from "node:os";
import { PassThrough } from "node:stream";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { CONFIRM_EVERY_BYTES, CONFIRM_EVERY_FRAMES } from "../../core/command-windows.js";
import { invalid } from "../../core/errors.js";
import { newId } from "../../core/ids.js";
import { fromConnectError } from "../../core/wire-errors.js";
import type {
  ExecFrameSchema,
  ExecStartSchema,
  ExitStatus,
} from "../../gen/barista/node/v1alpha1/processes_pb.js";
import type { EventResponseSchema, EventSchema } from "../../gen/e2b/process_pb.js";
import { refusal } from "../errors.js";
import { findSandbox } from "../sandbox.js";
import { requireRunning } from "./access.js";
import type { Caller } from "./caller.js";

type Frame = MessageInitShape<typeof ExecFrameSchema>["frame"];
type Start = Omit<MessageInitShape<typeof ExecStartSchema>, "$typeName">;
type Event = MessageInitShape<typeof EventSchema>["event"];
export type Reply = MessageInitShape<typeof EventResponseSchema>;

/** How long a command's output waits for a client that has left. It covers a snapshot's break. */
const PATIENCE_MS = 5000;

export function startCommand(caller: Caller, start: Start, hasInput: boolean) {
  const stream = new CommandStream(caller, newId(), 0n);
  const value = { ...start, ...stream.names, patienceMs: PATIENCE_MS };
  return stream.events({ case: "start", value }, hasInput);
}

/** Gives the output from an offset on. */
export function followCommand(caller: Caller, processId: string, fromOffset: bigint) {
  const stream = new CommandStream(caller, processId, fromOffset);
  return stream.events({ case: "attach", value: { ...stream.names, isUse: true } }, true);
}

class CommandStream {
  readonly names: { instanceId: string; processId: string; clientId: string };
  /** How much of the output has come. It is unset until the command is attached. */
  #offset: bigint | undefined;
  /** Names the sandbox that took the first start, so that a repeat never runs the command in another. */
  #incarnation: string | undefined;
  #hasEnded = false;

  constructor(
    private readonly caller: Caller,
    processId: string,
    private readonly fromOffset: bigint,
  ) {
    this.names = { instanceId: caller.instanceId, processId, clientId: newId() };
  }

  /** Attaches again when a snapshot or a fork cuts the stream. A pause or a kill ends it. */
  async *events(opening: Frame, hasInput: boolean): AsyncGenerator<Reply> {
    const { adapter, instanceId } = this.caller;
    for (;;) {
      const events = this.#attach(this.#firstFrame(opening), hasInput);
      try {
        for await (const event of events) yield { event: { event } };
        if (!this.#hasEnded) throw refusal(Code.Unavailable, "The command's stream broke off.");
      } catch (caught) {
        if (!this.#hasEnded && fromConnectError(caught).code !== Code.Aborted) throw caught;
      }
      if (this.#hasEnded) return;
      // With any other words than "was not found", an SDK asks how the sandbox is, and says that it was killed.
      await requireRunning(adapter, instanceId, { mayWake: false }).catch(async (error) => {
        const isPaused = await findSandbox(adapter, instanceId);
        throw isPaused ? error : refusal(Code.Unavailable, "The command's stream was cut");
      });
    }
  }

  #firstFrame(opening: Frame): Frame {
    if (this.#offset !== undefined) {
      return { case: "attach", value: { ...this.names, outputOffset: this.#offset } };
    }
    if (opening?.case !== "start") return opening;
    const incarnation = this.#incarnation;
    const confirmStart = incarnation === undefined;
    return { case: "start", value: { ...opening.value, incarnation, confirmStart } };
  }

  async *#attach(opening: Frame, hasInput: boolean): AsyncGenerator<Event> {
    const { node, options } = this.caller;
    const toNode = new PassThrough({ objectMode: true });
    const send = (frame: Frame) => toNode.write({ frame });
    let [unconfirmedBytes, unconfirmedFrames] = [0, 0];
    const confirm = () => {
      send({ case: "outputTaken", value: this.#offset ?? 0n });
      [unconfirmedBytes, unconfirmedFrames] = [0, 0];
    };
    send(opening);
    // A command that could not be started has no pid, and its output says why.
    let command = { pid: 0, pty: false };
    let startError = "";
    try {
      for await (const { frame } of node.exec(toNode, options)) {
        if (frame.case === "starting") {
          this.#incarnation = frame.value;
          send({ case: "startConfirmed", value: true });
        } else if (frame.case === "attached") {
          // The guest ignores a repeat, and an earlier one may have been lost with its stream.
          if (!hasInput) send({ case: "endInput", value: true });
          const isFirst = this.#offset === undefined;
          if (!isFirst && frame.value.droppedBytes > 0n) throw outputLost();
          command = frame.value;
          this.#offset = frame.value.outputOffset;
          if (isFirst && command.pid) yield { case: "start", value: { pid: command.pid } };
        } else if (frame.case === "stdout" || frame.case === "stderr") {
          const value = this.#take(frame.value);
          const output = { case: command.pty ? ("pty" as const) : frame.case, value };
          if (!command.pid) startError ||= Buffer.from(value).toString().trim();
          else if (value.length > 0) yield { case: "data", value: { output } };
          unconfirmedBytes += frame.value.length;
          if (
            ++unconfirmedFrames >= CONFIRM_EVERY_FRAMES ||
            unconfirmedBytes >= CONFIRM_EVERY_BYTES
          )
            confirm();
        } else if (frame.case === "exit") {
          confirm();
          toNode.end();
          if (!command.pid) throw invalid(startError);
          this.#hasEnded = true;
          yield { case: "end", value: endOf(frame.value) };
        }
      }
    } finally {
      toNode.end();
    }
  }

  /** Counts a chunk, and gives the part of it that the client wants. */
  #take(chunk: Uint8Array): Uint8Array {
    const offset = this.#offset ?? 0n;
    this.#offset = offset + BigInt(chunk.length);
    return chunk.subarray(Math.max(0, Number(this.fromOffset - offset)));
  }
}

function endOf({ code, signal, killReason }: ExitStatus) {
  const [name = signal] = Object.entries(constants.signals).find(([, it]) => it === signal) ?? [];
  const status = signal ? `signal: ${name}` : `exit status ${code}`;
  return {
    exitCode: signal ? -1 : code,
    exited: !signal,
    status,
    error: code ? [status, killReason].filter(Boolean).join(": ") : undefined,
  };
}

function outputLost(): Error {
  const message = "Some of the command's output was lost during a snapshot. Connect to it again.";
  return refusal(Code.DataLoss, message);
}
