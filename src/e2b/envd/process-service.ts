import { create, fromJsonString, toJsonString } from "@bufbuild/protobuf";
import { Code, type ServiceImpl } from "@connectrpc/connect";
import { INPUT_WINDOW_BYTES } from "../../core/command-windows.js";
import { invalid, notFound } from "../../core/errors.js";
import type { ProcessInfo } from "../../gen/barista/node/v1alpha1/processes_pb.js";
import {
  type Info,
  InfoSchema,
  type Input,
  type Process,
  type Selector,
  Signal,
  type Terminal,
} from "../../gen/e2b/process_pb.js";
import { refusal } from "../errors.js";
import { type Caller, callerOf, MAX_LIST_MIB, pathFor, retryIfCut } from "./caller.js";
import { followCommand, type Reply, startCommand } from "./command-events.js";
import { withKeepalive } from "./keepalive.js";
import { BASH, type Invocation, shellInvocation } from "./login-shell.js";

const PING: Reply = { event: { event: { case: "keepalive", value: {} } } };

/** The guest keeps each command's settings as its note, so they outlast a restart of the node. */
export const processService: ServiceImpl<typeof Process> = {
  async *start({ process: config, pty, tag, stdin = true }, context) {
    if (!config?.cmd) throw invalid("The request names no command.");
    const caller = callerOf(context);
    const asked = { cmd: [config.cmd, ...config.args], env: config.envs };
    const [user, { cmd, env }] = await Promise.all([caller.user(), invocationFor(caller, asked)]);
    const timeoutMs = context.timeoutMs();
    const start = {
      cmd,
      env: { USER: user.name, LOGNAME: user.name, ...env },
      workdir: pathFor(user, config.cwd || caller.workdir),
      user: user.user,
      pty: !!pty,
      termSize: sizeOf(pty),
      // A command ends with the call's timeout, even if its client has left by then.
      timeoutMs: timeoutMs === undefined ? 0n : BigInt(Math.max(1, Math.ceil(timeoutMs))),
      note: toJsonString(InfoSchema, create(InfoSchema, { config, tag })),
    };
    yield* withKeepalive(context, startCommand(caller, start, stdin || !!pty), PING);
  },

  async *connect({ process }, context) {
    const caller = callerOf(context);
    const { processId, outputBytes } = await find(caller, process).catch(async (caught) => {
      // The client of one that has ended gets its exit code.
      const ended = (await listed(caller)).findLast(({ pid }) => pid === process?.selector.value);
      return ended ?? Promise.reject(caught);
    });
    yield* withKeepalive(context, followCommand(caller, processId, outputBytes), PING);
  },

  async list(_, context) {
    const processes: Info[] = [];
    for await (const command of running(callerOf(context))) {
      const info = infoOf(command);
      if (info) processes.push(info);
    }
    return { processes };
  },

  async update({ process, pty }, context) {
    const caller = callerOf(context);
    const { node, instanceId, options } = caller;
    const { processId } = await find(caller, process);
    return node.feedProcess({ instanceId, processId, resize: sizeOf(pty) }, options).then(nothing);
  },

  async sendInput({ process, input }, context) {
    const caller = callerOf(context);
    return feed(caller, await find(caller, process), input).then(nothing);
  },

  async streamInput(requests, context) {
    const caller = callerOf(context);
    let command: ProcessInfo | undefined;
    for await (const { event } of requests) {
      if (event.case === "start") command = await find(caller, event.value.process);
      if (event.case !== "data") continue;
      if (!command) throw invalid("Name the command before sending its input.");
      await feed(caller, command, event.value.input);
    }
    return {};
  },

  async closeStdin({ process }, context) {
    const caller = callerOf(context);
    const { node, instanceId, options } = caller;
    const { processId, pty } = await find(caller, process);
    if (pty) throw invalid("A terminal's input cannot be closed. Send it Ctrl-D.");
    return node.feedProcess({ instanceId, processId, endInput: true }, options).then(nothing);
  },

  async sendSignal({ process, signal }, context) {
    if (signal !== Signal.SIGKILL && signal !== Signal.SIGTERM) {
      throw invalid(`Send SIGKILL or SIGTERM, and not signal ${signal}.`);
    }
    const caller = callerOf(context);
    const { node, instanceId, options } = caller;
    const { processId } = await find(caller, process);
    return node.signalProcess({ instanceId, processId, signal }, options).then(nothing);
  },
};

const nothing = () => ({});

function sizeOf(terminal: Terminal | undefined) {
  return terminal?.size && { rows: terminal.size.rows, cols: terminal.size.cols };
}

async function invocationFor({ node, instanceId, options }: Caller, asked: Invocation) {
  if (asked.cmd[0] !== BASH) return asked;
  const { exists } = await retryIfCut(() => node.statPath({ instanceId, path: BASH }, options));
  return shellInvocation(asked, exists);
}

async function feed(caller: Caller, { processId }: ProcessInfo, input: Input | undefined) {
  const { node, instanceId, options } = caller;
  const data = input?.input.value ?? new Uint8Array();
  for (let at = 0; at < data.length; at += INPUT_WINDOW_BYTES) {
    const stdin = data.subarray(at, at + INPUT_WINDOW_BYTES);
    await node.feedProcess({ instanceId, processId, stdin }, options);
  }
}

async function find(caller: Caller, process: Selector | undefined): Promise<ProcessInfo> {
  const { case: by, value } = process?.selector ?? {};
  if (!by) throw invalid("Name the command by its pid or its tag.");
  const found =
    typeof value === "number" ? (await listed(caller, value))[0] : await withTag(caller, value);
  if (found) return found;
  throw notFound(
    `No running command has the ${by} ${value}. commands.list() shows those that run.`,
  );
}

async function listed({ node, instanceId, options }: Caller, pid?: number): Promise<ProcessInfo[]> {
  const request = { instanceId, pid, isUse: true };
  return (await retryIfCut(() => node.listProcesses(request, options))).processes;
}

async function withTag(caller: Caller, tag: string | undefined) {
  for await (const command of running(caller)) if (infoOf(command)?.tag === tag) return command;
}

/** Notes may be long, so the node gives them one at a time. */
async function* running(caller: Caller): AsyncGenerator<ProcessInfo> {
  let textLength = 0;
  for (const { pid, exit } of await listed(caller)) {
    const [whole] = exit ? [] : await listed(caller, pid);
    if (!whole) continue;
    textLength += whole.note.length;
    if (textLength > MAX_LIST_MIB << 20) {
      const message = `The commands and their variables take more than ${MAX_LIST_MIB} MiB. Run "ps" to list them.`;
      throw refusal(Code.FailedPrecondition, message);
    }
    yield whole;
  }
}

/** A command that another kind of client started has no such note. */
function infoOf({ pid, note }: ProcessInfo): Info | undefined {
  try {
    const info = fromJsonString(InfoSchema, note);
    return info.config && { ...info, pid };
  } catch {
    return undefined;
  }
}
