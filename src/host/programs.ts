import { execFile } from "node:child_process";
import { accessSync, constants } from "node:fs";
import { basename, join } from "node:path";
import { BaristaError, hasErrno } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";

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
export function run(program: string, args: string[], options: RunOptions = {}): Promise<string> {
  const { input, timeoutMs = 60_000, signal, cwd } = options;
  const env = { ...process.env, PATH: SEARCH_PATH, LC_ALL: "C", ...options.env };
  return new Promise((resolve, reject) => {
    const child = execFile(
      program,
      args,
      { env, cwd, signal, timeout: timeoutMs, killSignal: "SIGKILL", maxBuffer: 64 << 20 },
      (error, stdout, stderr) => {
        if (!error) return resolve(stdout);
        if (signal?.aborted) return reject(signal.reason);
        if (hasErrno(error, "ENOENT")) return reject(missingProgram(program));
        const why = error.killed
          ? `it did not finish within ${timeoutMs / 1000} s`
          : stderr.trim() || `it ended with ${error.signal ?? error.code}`;
        reject(new Error(`${basename(program)} failed: ${why}`, { cause: error }));
      },
    );
    // A program that exits without reading its input is judged by its exit status.
    child.stdin?.on("error", () => {}).end(input);
  });
}

/** The full path of a program, if it is installed. */
export function findProgram(name: string): string | undefined {
  return SEARCH_PATH.split(":")
    .map((dir) => join(dir, name))
    .find((path) => {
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
