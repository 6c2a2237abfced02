import { PassThrough, type Readable, Writable } from "node:stream";
import { Code } from "@connectrpc/connect";
import { anyOf, unlessAborted } from "../../client/aborts.js";
import type { CallOptions, Connection } from "../../client/connection.js";
import { BaristaError } from "../../core/errors.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { ExitStatus } from "../../gen/barista/node/v1alpha1/processes_pb.js";
import { CommandInput } from "./input.js";
import { CommandLink, type CommandTarget } from "./link.js";
import { type Signal, signalCommand } from "./signals.js";
import type { CommandState, TerminalSize } from "./stream.js";

const LAST_KILL_TIMEOUT_MS = 10_000;

/**
 * A command in an instance. It survives a pause, a checkpoint and a restart of the node, with
 * no byte lost or repeated. As with a child process, output that nobody reads blocks the command,
 * and its streams simply end when it does: only `wait` tells whether it went well.
 */
export class CommandHandle implements AsyncDisposable {
  /** The name under which any client can attach to it or signal it. */
  readonly id: string;
  /** Ending it ends the command's input. It is destroyed when the command ends. */
  readonly stdin: Writable;
  readonly stdout: Readable;
  readonly stderr: Readable;
  /** Whether it runs on a terminal. */
  pty = false;
  /** How much of its output the instance had dropped before this client could get it. */
  droppedBytes = 0;
  readonly #state: CommandState;
  readonly #link: CommandLink;
  readonly #attached: Promise<void>;
  readonly #over: Promise<void>;
  readonly #leaving = new AbortController();
  readonly #hangUp = new AbortController();
  #isOver = false;

  private constructor(
    private readonly connection: Connection,
    private readonly target: CommandTarget,
    stop: AbortSignal | undefined,
  ) {
    this.id = target.processId;
    const input = new CommandInput();
    const output = { stdout: new PassThrough(), stderr: new PassThrough() };
    this.stdout = output.stdout;
    this.stderr = output.stderr;
    this.stdin = new Writable({
      write: (chunk: Buffer, _encoding, done) => {
        input.add(chunk, done);
        this.#link.onInput();
      },
      final: (done) => {
        input.ended = true;
        this.#link.onInput();
        done();
      },
    });

    const signal = anyOf(this.#hangUp.signal, connection.closed, stop);
    const impatient = anyOf(signal, this.#leaving.signal);
    let resolveAttached = () => {};
    this.#attached = new Promise((resolve) => {
      resolveAttached = resolve;
    });
    this.#state = {
      input,
      isLeaving: false,
      onOutput: (channel, data) => deliver(data, output[channel], impatient),
      onAttached: ({ pty, droppedBytes }) => {
        this.pty = pty;
        this.droppedBytes += Number(droppedBytes);
        resolveAttached();
      },
    };
    this.#link = new CommandLink(connection, target, this.#state);
    this.#over = this.#follow(signal, stop).finally(() => {
      this.#isOver = true;
      this.stdin.destroy();
      output.stdout.end();
      output.stderr.end();
    });
  }

  /** @internal Use `InstanceHandle.spawn` or `attach`. */
  static async open(connection: Connection, target: CommandTarget, stop?: AbortSignal) {
    const command = new CommandHandle(connection, target, stop);
    await Promise.race([command.#attached, command.#over]);
    return command;
  }

  /** Changes the size of the command's terminal. */
  resize(size: TerminalSize): void {
    this.#state.size = { ...size };
    this.#link.stream.wake();
  }

  /** Signals the command and its descendants. The default is SIGTERM. */
  kill(signal?: Signal, options: CallOptions = {}): Promise<void> {
    return signalCommand(this.connection, this.target, signal, options);
  }

  /**
   * Leaves the command running. The next client to attach gets the output from here on. Input that
   * is still waiting is dropped, so let `stdin` finish first.
   */
  async detach(): Promise<void> {
    this.#state.isLeaving = true;
    this.#leaving.abort();
    if (this.#link.stream.isAttached) this.#link.stream.wake();
    else this.#hangUp.abort();
    await this.#over.catch(() => {});
  }

  /**
   * Resolves when the command has ended. It throws if the command was lost, or was detached from.
   * The signal ends only the wait.
   */
  async wait({ signal }: CallOptions = {}): Promise<ExitStatus> {
    await unlessAborted(this.#over, signal);
    if (this.#state.exit) return this.#state.exit;
    const message = `This client has detached from command ${this.id}. Attach again to learn how it ends.`;
    throw new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.Canceled });
  }

  toJSON() {
    return { id: this.id, pty: this.pty, droppedBytes: this.droppedBytes };
  }

  /** Kills a command that this handle started. One that it only attached to is left running. */
  async [Symbol.asyncDispose](): Promise<void> {
    try {
      if (this.target.start && !this.#isOver) await this.#killForGood("The block was left");
    } finally {
      await this.detach();
    }
  }

  async #follow(signal: AbortSignal, stop: AbortSignal | undefined): Promise<void> {
    try {
      await this.#link.run(signal);
    } catch (error) {
      if (stop?.aborted && this.target.start) await this.#killForGood("The call was aborted");
      throw error;
    }
  }

  async #killForGood(why: string): Promise<void> {
    const options = { timeoutMs: LAST_KILL_TIMEOUT_MS };
    await signalCommand(this.connection, this.target, "SIGKILL", options).catch((cause) => {
      const { code, message } = BaristaError.from(cause);
      if (code === Code.NotFound) return;
      const warning = `${why}, but command ${this.id} may run on. ${message}`;
      throw new BaristaError(ErrorReason.UNSPECIFIED, warning, { code: Code.Canceled, cause });
    });
  }
}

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
