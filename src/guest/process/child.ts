import { closeSync } from "node:fs";
import { constants } from "node:os";
import { create } from "@bufbuild/protobuf";
import { messageOf } from "../../core/errors.js";
import {
  type Bootstrap,
  type ExitStatus,
  ExitStatusSchema,
  type Kernel,
  type TermSize,
} from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { watchForKills } from "../guards/kills.js";
import type { Role } from "../kernel/oom-scores.js";
import { afterRunningFor } from "../kernel/running-time.js";
import { sendSignal, signalSession, signalTree } from "../kernel/signals.js";
import { Sink, Source } from "./descriptors.js";
import { type Invocation, planLaunch } from "./launch.js";
import type { Channel } from "./output-buffer.js";
import { onExit } from "./reaper.js";
import { MissingError, spawn } from "./spawn.js";
import { knowsForeground, type OpenStdio, resizeTerminal, type Stdio, withStdio } from "./stdio.js";

/** How long output is awaited after the exit, from descendants that still hold the pipe. */
const DRAIN_MS = 500;
const CTRL_D = 4;
const LINE_ENDS = [0x0a, 0x0d];

export interface ChildOptions extends Invocation {
  stdio: OpenStdio;
  /** Decides whom Linux kills first for memory. The default is a command. */
  role?: Role;
  /** Called once the process is gone or has failed to start, before its last output is read. */
  onGone?(): void;
}

/** A child process. If it cannot be started, it appears to have written why to stderr and failed. */
export class Child {
  /** Settles after the last of the output. It never rejects. */
  readonly ended: Promise<ExitStatus>;
  /** Set as soon as the process itself is gone. */
  exit: ExitStatus | undefined;
  startError = "";
  /** Unset if the process could not be started. */
  pid: number | undefined;

  #onOutput: (channel: Channel, data: Buffer) => void;
  #onDrained = () => {};
  #sources: Source[] = [];
  #stdin: Sink | undefined;
  #master: number | undefined;
  #midLine = false;

  constructor(
    instance: Bootstrap,
    options: ChildOptions,
    onOutput: (channel: Channel, data: Buffer) => void,
  ) {
    this.#onOutput = onOutput;
    const { kernel } = instance;
    try {
      const launch = planLaunch(instance, options);
      const { pid, stdio } = withStdio(options.stdio, launch.user, kernel, (stdio) => ({
        pid: spawn(launch, stdio.child, options.role ?? "command"),
        stdio,
      }));
      this.ended = this.#follow(pid, stdio, kernel, options);
    } catch (error) {
      options.onGone?.();
      const name = JSON.stringify(options.cmd[0]?.slice(0, 200) ?? "");
      this.startError = `Cannot start ${name}: ${messageOf(error).slice(0, 2000)}.`;
      onOutput("stderr", Buffer.from(`${this.startError}\n`));
      this.exit = create(ExitStatusSchema, { code: error instanceof MissingError ? 127 : 126 });
      this.ended = Promise.resolve(this.exit);
    }
  }

  async writeStdin(data: Uint8Array): Promise<void> {
    const last = data.at(-1);
    if (last !== undefined) this.#midLine = !LINE_ENDS.includes(last);
    await this.#stdin?.write(data);
  }

  /** A terminal cannot be half closed. It gets Ctrl-D, twice if the first only ends a line. */
  async endStdin(): Promise<void> {
    if (this.#master === undefined) this.#stdin?.close();
    else await this.#stdin?.write(Buffer.alloc(this.#midLine ? 2 : 1, CTRL_D));
  }

  resize(size: TermSize): void {
    if (this.#master === undefined || this.pid === undefined) return;
    resizeTerminal(this.#master, size);
    // Older releases of gVisor record the size and send no SIGWINCH.
    if (!knowsForeground(this.#master)) signalSession(this.pid, constants.signals.SIGWINCH);
  }

  pauseOutput(): void {
    for (const source of this.#sources) source.pause();
  }

  resumeOutput(): void {
    for (const source of this.#sources) source.resume();
  }

  /** Signals the process alone. */
  signal(signal: number): void {
    if (this.pid !== undefined && !this.exit) sendSignal(this.pid, signal);
  }

  /** Signals the process and its descendants, including those that have outlived it. */
  signalTree(signal: number): void {
    if (this.pid !== undefined) signalTree(this.pid, this.exit !== undefined, signal);
  }

  #follow(
    pid: number,
    stdio: Stdio,
    kernel: Kernel,
    { pty, onGone }: ChildOptions,
  ): Promise<ExitStatus> {
    const { input, outputs, held } = stdio;
    const killedFor = watchForKills(pid, kernel);
    this.pid = pid;
    if (input !== undefined) this.#stdin = new Sink(input);
    if (pty) this.#master = input;
    const onEnd = () => this.#sources.every(({ ended }) => ended) && this.#onDrained();
    this.#sources = outputs.map(
      ([channel, fd]) => new Source(fd, (data) => this.#onOutput(channel, data), onEnd),
    );
    return new Promise((resolve) => {
      onExit(pid, (exit) => {
        this.exit = Object.assign(exit, { killedFor: killedFor(exit) });
        this.#master = undefined;
        this.#stdin?.close();
        onGone?.();
        if (held !== undefined) closeSync(held);
        resolve(this.#drain().then(() => exit));
      });
    });
  }

  async #drain(): Promise<void> {
    // All that the process itself wrote is read now, however slow the reader is.
    for (const source of this.#sources) source.flush();
    if (this.#sources.every(({ ended }) => ended)) return;
    await new Promise<void>((resolve) => {
      const cancel = afterRunningFor(DRAIN_MS, resolve);
      this.#onDrained = () => {
        cancel();
        resolve();
      };
    });
    // Closing the pipes would kill a server that was left in the background when it next logs.
    this.#onOutput = () => {};
    this.resumeOutput();
  }
}
