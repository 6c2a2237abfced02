import { accessSync, constants, existsSync } from "node:fs";
import type { Socket } from "node:net";
import { basename, join } from "node:path";
import { BaristaError, hasErrno } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { type Child, type ChildPlan, NOTHING, PIPE, startChild } from "./child.js";

const MAX_OUTPUT_BYTES = 64 << 20;

/** The caller's PATH, and the folders of system programs, which `sudo` and cron often leave out. */
export const SEARCH_PATH = `${process.env.PATH}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin`;

export interface RunOptions {
  /** Text for stdin. */
  input?: string;
  /** The program is killed after this long. The default is 60 s. */
  timeoutMs?: number;
  signal?: AbortSignal;
  /** Added to this process's environment. */
  env?: Record<string, string>;
  cwd?: string;
}

/** Runs a program without a shell and returns its stdout. A failure carries its stderr. */
export async function run(program: string, args: string[], options: RunOptions = {}) {
  const { input, timeoutMs = 60_000, signal, cwd } = options;
  signal?.throwIfAborted();
  const { pipes, ended, kill } = start(program, args, {
    env: { ...process.env, PATH: SEARCH_PATH, LC_ALL: "C", ...options.env },
    cwd,
    descriptors: { 0: input === undefined ? NOTHING : PIPE, 1: PIPE, 2: PIPE },
    isSessionLeader: false,
  });
  if (input !== undefined) pipes[0]?.end(input);

  let killedFor = "";
  function giveUp(why: string): void {
    killedFor ||= why;
    kill();
    // A child of the program may hold them open.
    for (const pipe of pipes) pipe.destroy();
  }
  const cancel = () => giveUp("it was cancelled");
  const timer = setTimeout(giveUp, timeoutMs, `it did not finish within ${timeoutMs / 1000} s`);
  signal?.addEventListener("abort", cancel);
  const reading = pipes.slice(-2).map((pipe) => readAll(pipe, giveUp));
  const [end, stdout = "", stderr = ""] = await Promise.all([ended, ...reading]);
  clearTimeout(timer);
  signal?.removeEventListener("abort", cancel);
  for (const pipe of pipes) pipe.destroy();

  if (end === 0 && !killedFor) return stdout;
  signal?.throwIfAborted();
  const why = killedFor || stderr.trim() || `it ended with ${end}`;
  throw new Error(`${basename(program)} failed: ${why}`);
}

/** Starts a program that is given by its name or its path. */
export function start(
  program: string,
  args: string[],
  plan: Omit<ChildPlan, "path" | "argv">,
): Child {
  const path = program.includes("/") ? program : findProgram(program, plan.env.PATH);
  if (!path) throw missingProgram(program);
  try {
    return startChild({ ...plan, path, argv: [program, ...args] });
  } catch (error) {
    throw hasErrno(error, "ENOENT") ? missingProgram(program) : error;
  }
}

function readAll(pipe: Socket, giveUp: (why: string) => void): Promise<string> {
  let text = "";
  pipe.setEncoding("utf8").on("data", (chunk) => {
    text += chunk;
    if (pipe.bytesRead > MAX_OUTPUT_BYTES) giveUp("it printed too much");
  });
  return new Promise((resolve) => pipe.once("close", () => resolve(text)));
}

/** The full path of a program, if it is installed. */
export function findProgram(name: string, searchPath = SEARCH_PATH): string | undefined {
  return searchPath
    .split(":")
    .map((dir) => join(dir, name))
    .find((path) => {
      // Most folders lack it, and an exception for each would be slow.
      if (!existsSync(path)) return false;
      try {
        accessSync(path, constants.X_OK);
        return true;
      } catch {
        return false;
      }
    });
}

export function missingProgram(name: string): BaristaError {
  return new BaristaError(
    ErrorReason.SUBSTRATE_UNAVAILABLE,
    `${name} is not installed on this host. Run "sudo barista setup".`,
  );
}
