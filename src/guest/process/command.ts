import { constants } from "node:os";
import { create } from "@bufbuild/protobuf";
import { timestampNow } from "@bufbuild/protobuf/wkt";
import {
  type Bootstrap,
  type ExecStart,
  type ProcessInfo,
  ProcessInfoSchema,
} from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { trustAuthority } from "../files/trust.js";
import { afterRunningFor } from "../kernel/running-time.js";
import { startBuffered } from "./buffered-child.js";
import type { Child } from "./child.js";
import type { OutputBuffer } from "./output-buffer.js";
import { pipes, terminal } from "./stdio.js";

const MAX_CLIENTS = 64;
const COMMAND_LINE_LENGTH = 200;
/** A timeout may be hours long, and should not keep an idle sandbox busy. */
const TIMEOUT_TICK_MS = 1000;

/** What a command remembers of one client, from each of its streams to the next. */
export interface Client {
  receivedBytes: number;
  takenBytes: number;
  hasEndedInput: boolean;
  /** The latest stream. Once there is a newer one, what is left in the older no longer counts. */
  stream?: { end(): void; wake(): void };
}

/** A process that Exec has started. */
export class Command {
  readonly child: Child;
  readonly output: OutputBuffer;
  readonly pty: boolean;
  readonly detachable: boolean;
  readonly keepsAllOutput: boolean;
  readonly startedBy: string;
  /** A client has had all of the output and the exit status. */
  collected = false;
  hasEndedInput = false;
  /** Kept only while the process runs. */
  note: string;
  readonly #patienceMs: number;
  #stopWaiting = () => {};
  readonly #facts: Pick<ProcessInfo, "processId" | "commandLine" | "startedAt">;
  readonly #clients = new Map<string, Client>();
  #input = Promise.resolve();

  constructor(instance: Bootstrap, start: ExecStart) {
    const { processId, cmd, env, workdir, user, pty, termSize } = start;
    trustAuthority(instance, start.authority);
    const stdio = pty ? terminal(termSize) : pipes({ hasInput: true });
    const started = startBuffered(instance, { cmd, env, workdir, user, stdio, pty });
    this.child = started.child;
    this.output = started.output;
    this.pty = pty;
    this.detachable = start.detachable;
    this.keepsAllOutput = start.keepAllOutput;
    this.startedBy = start.clientId;
    const commandLine = cmd.join(" ").slice(0, COMMAND_LINE_LENGTH);
    this.#facts = { processId, commandLine, startedAt: timestampNow() };
    this.#patienceMs = start.patienceMs;
    this.note = start.note;
    const kill = () => this.child.signalTree(constants.signals.SIGKILL);
    const timeoutMs = Number(start.timeoutMs);
    const cancelTimeout =
      timeoutMs > 0 ? afterRunningFor(timeoutMs, kill, TIMEOUT_TICK_MS) : undefined;
    void this.child.ended.then(() => {
      cancelTimeout?.();
      this.note = "";
    });
  }

  /** A stream has broken. Output is kept for its client until the command's `patience_ms` is over. */
  awaitClient(): void {
    if (this.#patienceMs === 0) return;
    this.#stopWaiting();
    this.#stopWaiting = afterRunningFor(this.#patienceMs, () => this.forgetClient());
  }

  /** A client has left, so output need no longer be kept for it. */
  forgetClient(): void {
    this.output.keepUnconfirmed(this.keepsAllOutput || this.output.readerCount > 0);
  }

  client(id: string): Client {
    const client = this.#clients.get(id) ?? {
      receivedBytes: 0,
      takenBytes: 0,
      hasEndedInput: false,
    };
    // The map is kept in the order of use, so that the least recently used client is dropped.
    this.#clients.delete(id);
    this.#clients.set(id, client);
    for (const [old] of [...this.#clients].slice(0, -MAX_CLIENTS)) this.#clients.delete(old);
    return client;
  }

  /** Queues input, or without any its end. It resolves once the process has taken it. */
  feed(data?: Uint8Array): Promise<void> {
    const { child } = this;
    // A terminal takes more input after its Ctrl-D.
    this.hasEndedInput ||= !data && !this.pty;
    this.#input = this.#input.then(() => (data ? child.writeStdin(data) : child.endStdin()));
    return this.#input;
  }

  describe(): ProcessInfo {
    const { child, output, pty, collected } = this;
    return create(ProcessInfoSchema, {
      ...this.#facts,
      pid: child.pid,
      pty,
      exit: output.ended ? child.exit : undefined,
      outputBytes: BigInt(output.endOffset),
      clients: output.readerCount,
      collected,
    });
  }
}
