import { PassThrough, type Readable, Writable } from "node:stream";
import { Code } from "@connectrpc/connect";
import { BaristaError } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { ExitStatus } from "../gen/barista/node/v1alpha1/processes_pb.js";
import { argvOf, type CommandLine } from "./command-line.js";
import type { Connection } from "./connection.js";
import { Outbox } from "./outbox.js";

const MAX_FRAME_BYTES = 64 << 10;

export interface TerminalSize {
  rows: number;
  cols: number;
}

export interface SpawnOptions {
  /** Laid over the workload's environment. */
  env?: Record<string, string>;
  /** The default is the workload's folder. */
  workdir?: string;
  /** USER or USER:GROUP, by name or number. The default is the workload's user. */
  user?: string;
  /** Runs the command on a terminal of this size, where stderr arrives as stdout. */
  terminal?: TerminalSize;
  /** Ends the command. */
  signal?: AbortSignal;
}

/**
 * A command in an instance. As with a child process, output that nobody reads holds the command
 * up, and its streams simply end when it does: only `wait` tells whether it went well.
 */
export class CommandHandle {
  /** Ending it ends the command's input. It is destroyed when the command ends. */
  readonly stdin: Writable;
  readonly stdout: Readable;
  readonly stderr: Readable;
  readonly #outbox = new Outbox();
  readonly #exit: Promise<ExitStatus>;

  /** @internal Use `InstanceHandle.spawn`. */
  constructor(connection: Connection, instanceId: string, cmd: CommandLine, options: SpawnOptions) {
    const { env, workdir, user, terminal: termSize, signal } = options;
    const start = { instanceId, cmd: argvOf(cmd), env, workdir, user, termSize, pty: !!termSize };
    this.#outbox.add({ case: "start", value: start });

    this.stdin = new Writable({
      write: (chunk: Buffer, _encoding, sent) => {
        for (let at = 0; at < chunk.length; at += MAX_FRAME_BYTES) {
          this.#outbox.add({ case: "stdin", value: chunk.subarray(at, at + MAX_FRAME_BYTES) });
        }
        this.#outbox.whenEmpty(sent);
      },
      final: (done) => {
        this.#outbox.close();
        done();
      },
    });
    const output = { stdout: new PassThrough(), stderr: new PassThrough() };
    this.stdout = output.stdout;
    this.stderr = output.stderr;

    this.#exit = connection.call(this.#converse(connection, output, signal)).finally(() => {
      this.#outbox.close();
      this.stdin.destroy();
      output.stdout.end();
      output.stderr.end();
    });
    // A failure belongs to whoever calls `wait`, however late that is.
    this.#exit.catch(() => {});
  }

  /** Changes the size of the command's terminal. It has no effect once stdin has ended. */
  resize(size: TerminalSize): void {
    this.#outbox.add({ case: "resize", value: size });
  }

  /** Resolves when the command has ended. It throws if the command could not be run or was lost. */
  wait(): Promise<ExitStatus> {
    return this.#exit;
  }

  async #converse(connection: Connection, output: Output, stop?: AbortSignal): Promise<ExitStatus> {
    const hangUp = new AbortController();
    const signal = AbortSignal.any([hangUp.signal, ...(stop ? [stop] : [])]);
    let exit: ExitStatus | undefined;
    for await (const { frame } of connection.rpc.exec(this.#outbox.frames(), { signal })) {
      if (frame.case === "stdout" || frame.case === "stderr") {
        await deliver(frame.value, output[frame.case], signal);
      } else if (frame.case === "exit") {
        exit = frame.value;
        this.#outbox.close();
        // Input that nobody will read would hold the stream open. Otherwise both halves close in
        // the ordinary way, because HTTP/2 servers drop a client that resets many streams.
        if (this.#outbox.isSending) {
          hangUp.abort();
          break;
        }
      }
    }
    if (exit) return exit;
    throw new BaristaError(
      ErrorReason.UNSPECIFIED,
      "The command's stream ended without an exit status, so its output may be incomplete. Check that the node and the instance are running.",
      { code: Code.Unavailable },
    );
  }
}

type Output = Record<"stdout" | "stderr", Writable>;

/** Waits until there is room for more. Output for a reader that has gone is dropped. */
async function deliver(data: Uint8Array, to: Writable, signal: AbortSignal): Promise<void> {
  if (to.destroyed || to.write(data) || signal.aborted) return;
  await new Promise<void>((resolve) => {
    const goOn = () => {
      to.off("drain", goOn).off("close", goOn);
      signal.removeEventListener("abort", goOn);
      resolve();
    };
    to.on("drain", goOn).on("close", goOn);
    signal.addEventListener("abort", goOn);
  });
}
