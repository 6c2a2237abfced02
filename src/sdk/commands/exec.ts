import type { Readable } from "node:stream";
import { anyOf } from "../../client/aborts.js";
import { BaristaError } from "../../core/errors.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { CommandHandle } from "./handle.js";
import type { SpawnOptions } from "./spawn.js";

export interface ExecOptions extends SpawnOptions {
  /** The whole of the command's input. The default is none. */
  input?: string | Uint8Array;
  /** A command that prints more than this is ended, and the call throws. The default is 64 MiB. */
  maxOutputBytes?: number;
}

export interface ExecResult {
  /** 128 plus the signal, if one ended the command. */
  exitCode: number;
  stdout: string;
  stderr: string;
  /** Set if the command, or a process of it, was killed because memory or processes ran out. */
  killReason?: string;
}

/** Runs a command to its end, and collects its output as UTF-8 text. */
export async function collect(
  spawn: (options: SpawnOptions) => Promise<CommandHandle>,
  options: ExecOptions,
): Promise<ExecResult> {
  const { input, maxOutputBytes = 64 << 20 } = options;
  const tooMuch = new AbortController();
  const signal = anyOf(tooMuch.signal, options.signal);
  const command = await spawn({ ...options, signal });
  command.stdin.end(input);

  let outputBytes = 0;
  const read = async (stream: Readable) => {
    const chunks: Buffer[] = [];
    for await (const chunk of stream) {
      outputBytes += chunk.length;
      if (outputBytes > maxOutputBytes) tooMuch.abort();
      else chunks.push(chunk);
    }
    return Buffer.concat(chunks).toString();
  };
  const [stdout, stderr] = await Promise.all([read(command.stdout), read(command.stderr)]);
  if (tooMuch.signal.aborted) {
    throw new BaristaError(
      ErrorReason.RESOURCES_EXHAUSTED,
      `The command printed more than ${maxOutputBytes} bytes. Raise maxOutputBytes, or stream its output with spawn().`,
    );
  }
  const { code, killReason } = await command.wait();
  return { exitCode: code, stdout, stderr, ...(killReason && { killReason }) };
}
