import { ulid } from "ulid";
import { anyOf } from "../../client/aborts.js";
import type { Connection } from "../../client/connection.js";
import { wholeNumber } from "../whole-number.js";
import { argvOf, type CommandLine } from "./command-line.js";
import { CommandHandle } from "./handle.js";
import { CommandInput } from "./input.js";
import { CommandLink, type CommandTarget } from "./link.js";
import type { CommandState, TerminalSize } from "./stream.js";

interface LinkOptions {
  /** How long a node or a guest may be unreachable. A pause does not count. The default is 300 s. */
  reattachTimeoutMs?: number;
  /**
   * Lets the instance fall idle although this client is attached, so that only a lease keeps it
   * awake. The default is that an attached client holds off the TTL.
   */
  letsSleep?: boolean;
}

export interface SpawnOptions extends LinkOptions {
  /** A ULID, under which any client can attach to it. The default is a new one. */
  id?: string;
  /** Added to the workload's environment. */
  env?: Record<string, string>;
  /** The default is the workload's folder. */
  workdir?: string;
  /** USER or USER:GROUP, by name or number. The default is the workload's user. */
  user?: string;
  /** Runs the command on a terminal of this size, where stderr arrives as stdout. */
  terminal?: TerminalSize;
  /**
   * After `detach`, the command waits once 4 MiB of its output are unread. By default it keeps
   * running, and its oldest output is dropped.
   */
  keepAllOutput?: boolean;
  /** Kills the command. */
  signal?: AbortSignal;
}

export interface AttachOptions extends LinkOptions {
  /** Where to begin, in stdout and stderr together. The default is where the last client left off. */
  offset?: number;
  /** Drops the connection, and leaves the command running. */
  signal?: AbortSignal;
}

export interface DetachedOptions extends SpawnOptions {
  /** Leaves its input open for a client that attaches later. The default is that it has none. */
  keepStdinOpen?: boolean;
}

export function spawn(
  connection: Connection,
  instanceId: string,
  command: CommandLine,
  options: SpawnOptions,
) {
  return CommandHandle.open(connection, newCommand(instanceId, command, options), options.signal);
}

/** Detaches as soon as the command has started, having taken none of its output. */
export async function spawnDetached(
  connection: Connection,
  instanceId: string,
  command: CommandLine,
  options: DetachedOptions,
): Promise<string> {
  const target = newCommand(instanceId, command, options);
  const input = new CommandInput();
  input.ended = !options.keepStdinOpen;
  const state: CommandState = {
    input,
    isLeaving: false,
    onOutput: async () => {},
    onAttached() {
      state.isLeaving = true;
    },
  };
  const signal = anyOf(connection.closed, options.signal);
  await new CommandLink(connection, target, state).run(signal);
  return target.processId;
}

export function attach(
  connection: Connection,
  instanceId: string,
  processId: string,
  options: AttachOptions,
) {
  const offset = options.offset && wholeNumber("offset", options.offset, Number.MAX_SAFE_INTEGER);
  const target = { instanceId, processId, offset, ...linkSettings(options) };
  return CommandHandle.open(connection, target, options.signal);
}

function newCommand(
  instanceId: string,
  command: CommandLine,
  options: SpawnOptions,
): CommandTarget {
  const { env, workdir, user, terminal: termSize, keepAllOutput } = options;
  const start = {
    cmd: argvOf(command),
    env,
    workdir,
    user,
    termSize,
    pty: !!termSize,
    keepAllOutput,
  };
  return { instanceId, processId: options.id ?? ulid(), start, ...linkSettings(options) };
}

function linkSettings({ reattachTimeoutMs, letsSleep }: LinkOptions) {
  return { reattachTimeoutMs, letsSleep };
}
