import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import { once } from "node:events";
import { CLI } from "../support/node.js";

/** Runs a command as a user who may read the checkout, wherever it is, and write nothing. */
export const AS_NOBODY = [
  ...["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"],
  ...["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"],
];

export interface Outcome {
  code: number | null;
  stdout: string;
  stderr: string;
}

export interface LaunchOptions {
  env?: Record<string, string>;
  cwd?: string;
  /** Gives the program a process group of its own, as a shell does. */
  detached?: boolean;
}

/** A running program whose output is collected. */
export class Launched {
  readonly child: ChildProcessWithoutNullStreams;
  readonly outcome: Promise<Outcome>;
  stdout = "";
  stderr = "";

  constructor([program = "", ...args]: string[], options: LaunchOptions = {}) {
    this.child = spawn(program, args, { ...options, env: { ...process.env, ...options.env } });
    for (const name of ["stdout", "stderr"] as const) {
      this.child[name].setEncoding("utf8").on("data", (text) => {
        this[name] += text;
      });
    }
    // Many programs end without reading their input.
    this.child.stdin.on("error", () => {});
    this.outcome = once(this.child, "close").then(([code]) => ({
      code,
      stdout: this.stdout,
      stderr: this.stderr,
    }));
  }

  /** Waits until stdout matches, and gives the first group of the match. */
  async printed(pattern: RegExp): Promise<string> {
    for (let ended = false; ; ) {
      const match = pattern.exec(this.stdout);
      if (match) return match[1] ?? match[0];
      if (ended) throw new Error(`No ${pattern} in:\n${this.stdout}${this.stderr}`);
      const more = once(this.child.stdout, "data").then(() => false);
      ended = await Promise.race([more, this.outcome.then(() => true)]);
    }
  }

  finish(input: string | Buffer = ""): Promise<Outcome> {
    this.child.stdin.end(input);
    return this.outcome;
  }
}

/** Starts the built command line. */
export function launch(args: string[], options?: LaunchOptions): Launched {
  return new Launched([CLI, ...args], options);
}

/** The command line as a client of one node. */
export function cliFor(socket: string) {
  const env = { BARISTA_NODE: socket };
  const attempt = (...args: string[]) => launch(args, { env }).finish();
  /** What a verb that must succeed prints, without the last newline. */
  const barista = async (...args: string[]) => {
    const { code, stdout, stderr } = await attempt(...args);
    if (code !== 0) throw new Error(`barista ${args.join(" ")} exited with ${code}: ${stderr}`);
    return stdout.replace(/\n$/, "");
  };
  const json = async (...args: string[]) => JSON.parse(await barista("--json", ...args));
  return { env, attempt, barista, json };
}
