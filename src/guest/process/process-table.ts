import { Code } from "@connectrpc/connect";
import { invalid, notFound } from "../../core/errors.js";
import type {
  Bootstrap,
  ExecStart,
  FeedProcessRequest,
  ProcessInfo,
  SignalProcessRequest,
} from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { statusError } from "../errors.js";
import { Command } from "./command.js";

const MAX_RUNNING = 1024;
/** How many commands that have ended are remembered: those that a client saw end, and the others. */
const MAX_COLLECTED = 32;
const MAX_UNCOLLECTED = 1024;
const MAX_ENDED_OUTPUT_BYTES = 32 << 20;
const MAX_EARLY_SIGNALS = 256;
const MAX_ID_LENGTH = 256;
const MAX_NOTE_BYTES = 256 << 10;
const MAX_SIGNAL = 64;

/** The commands that Exec has started, by the node's name for them. */
export class ProcessTable {
  /** Oldest first. */
  readonly #commands = new Map<string | symbol, Command>();
  /** In the order in which they ended. */
  readonly #ended = new Map<string | symbol, Command>();
  /** Signals that overtook their Exec, which travels on another stream. Oldest first. */
  #earlySignals: { id: string; signal: number }[] = [];

  constructor(private readonly instance: Bootstrap) {}

  start(start: ExecStart): Command {
    const { processId, clientId } = start;
    checkId(processId);
    if (Buffer.byteLength(start.note) > MAX_NOTE_BYTES) {
      throw invalid(`The command's note has more than ${MAX_NOTE_BYTES} bytes. Shorten it.`);
    }
    this.#forgetOldest();
    const id = processId || Symbol("unnamed");
    const existing = this.#commands.get(id);
    if (existing?.detachable && clientId && existing.startedBy === clientId) return existing;
    if (existing) {
      throw statusError(Code.AlreadyExists, `Process id "${processId}" is taken. Use another.`);
    }
    if (this.#commands.size - this.#ended.size >= MAX_RUNNING) {
      const message = `${MAX_RUNNING} commands are running already. End some, and try again.`;
      throw statusError(Code.ResourceExhausted, message);
    }
    const command = new Command(this.instance, start);
    this.#commands.set(id, command);
    void command.child.ended.then(() => {
      this.#ended.set(id, command);
      this.#forgetOldest();
    });

    const early = this.#earlySignals.filter((it) => it.id === id);
    this.#earlySignals = this.#earlySignals.filter((it) => it.id !== id);
    for (const { signal } of early) command.child.signalTree(signal);
    return command;
  }

  find(id: string): Command {
    checkId(id);
    const command = this.#commands.get(id);
    if (command) return command;
    throw notFound(
      `There is no command ${id}: it ended long ago, or the instance was booted or rolled back since. "barista ps" lists them.`,
    );
  }

  list(pid?: number): ProcessInfo[] {
    const commands = [...this.#commands.values()];
    if (pid === undefined) return commands.map((command) => command.describe());
    return commands
      .filter(({ child }) => child.pid === pid && !child.exit)
      .map((command) => ({ ...command.describe(), note: command.note }));
  }

  async feed({ processId, resize, stdin, endInput }: FeedProcessRequest): Promise<void> {
    const command = this.find(processId);
    if (stdin.length > 0 && command.hasEndedInput) {
      const message = "The command's input is closed. Start it with its input open.";
      throw statusError(Code.FailedPrecondition, message);
    }
    if (resize) command.child.resize(resize);
    if (stdin.length > 0) await command.feed(stdin);
    if (endInput && !command.hasEndedInput) await command.feed();
  }

  signal({ processId: id, signal, mustExist }: SignalProcessRequest): void {
    checkId(id);
    if (signal < 0 || signal > MAX_SIGNAL) {
      throw invalid(`There is no signal ${signal}. Give a number up to ${MAX_SIGNAL}.`);
    }
    if (mustExist || this.#commands.has(id)) this.find(id).child.signalTree(signal);
    else this.#earlySignals = [...this.#earlySignals, { id, signal }].slice(-MAX_EARLY_SIGNALS);
  }

  #forgetOldest(): void {
    const left = {
      collected: MAX_COLLECTED,
      others: MAX_UNCOLLECTED,
      bytes: MAX_ENDED_OUTPUT_BYTES,
    };
    for (const [id, { output, collected }] of [...this.#ended].reverse()) {
      if (output.readerCount > 0) continue;
      left.bytes -= output.heldBytes;
      if (left.bytes < 0) output.clear();
      if (--left[collected ? "collected" : "others"] >= 0) continue;
      this.#ended.delete(id);
      this.#commands.delete(id);
    }
  }
}

function checkId(id: string): void {
  if (id.length > MAX_ID_LENGTH) {
    throw invalid(`The process id has ${id.length} characters. Use at most ${MAX_ID_LENGTH}.`);
  }
}
