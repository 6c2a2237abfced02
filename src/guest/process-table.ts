import { Code } from "@connectrpc/connect";
import { invalid } from "../core/errors.js";
import type { Bootstrap, ExecStart } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import { statusError } from "./grpc.js";
import { type HostedProcess, hostProcess } from "./hosted-process.js";

const MAX_RUNNING = 1024;
const MAX_FINISHED = 32;
const MAX_EARLY_SIGNALS = 256;
const MAX_ID_LENGTH = 256;
const MAX_SIGNAL = 64;

/** The commands that Exec has started, by the node's name for them. */
export class ProcessTable {
  readonly #instance: Bootstrap;
  readonly #processes = new Map<string | symbol, HostedProcess>();
  /** Oldest first. */
  readonly #finished: (string | symbol)[] = [];
  /** Signals that overtook their Exec, which travels on another stream. Oldest first. */
  #earlySignals: { id: string; signal: number }[] = [];

  constructor(instance: Bootstrap) {
    this.#instance = instance;
  }

  start({ processId, cmd, env, workdir, user, pty, termSize }: ExecStart): HostedProcess {
    checkId(processId);
    const id = processId || Symbol("unnamed");
    if (this.#processes.has(id)) {
      throw statusError(Code.AlreadyExists, `Process id "${processId}" is taken. Use another.`);
    }
    if (this.#processes.size - this.#finished.length >= MAX_RUNNING) {
      const message = `${MAX_RUNNING} commands are running already. End some, and try again.`;
      throw statusError(Code.ResourceExhausted, message);
    }
    const stdio = pty ? "pty" : "pipes";
    const hosted = hostProcess(this.#instance, { cmd, env, workdir, user, stdio, termSize });
    this.#processes.set(id, hosted);
    void hosted.child.ended.then(() => {
      this.#finished.push(id);
      for (const old of this.#finished.splice(0, this.#finished.length - MAX_FINISHED)) {
        this.#processes.delete(old);
      }
    });
    const early = this.#earlySignals.filter((it) => it.id === id);
    this.#earlySignals = this.#earlySignals.filter((it) => it.id !== id);
    for (const { signal } of early) hosted.child.signalTree(signal);
    return hosted;
  }

  /** An id that is not known is no error: its command is yet to start, or ended long ago. */
  signal(id: string, signal: number): void {
    checkId(id);
    if (signal < 0 || signal > MAX_SIGNAL) {
      const message = `There is no signal ${signal}. Give a number up to ${MAX_SIGNAL}.`;
      throw invalid(message);
    }
    const hosted = this.#processes.get(id);
    if (hosted) hosted.child.signalTree(signal);
    else this.#earlySignals = [...this.#earlySignals, { id, signal }].slice(-MAX_EARLY_SIGNALS);
  }
}

function checkId(id: string): void {
  if (id.length > MAX_ID_LENGTH) {
    const message = `The process id has ${id.length} characters. Use at most ${MAX_ID_LENGTH}.`;
    throw invalid(message);
  }
}
