import { spawnSync } from "node:child_process";
import { finished } from "node:stream/promises";
import type { InstanceHandle, SpawnOptions, TerminalSize } from "../sdk/index.js";
import { exitCodeFor } from "./failure.js";

export interface AttachOptions extends Pick<SpawnOptions, "env" | "workdir" | "user"> {
  tty: boolean;
  forwardInput: boolean;
}

/** Runs a command on this process's standard streams, and gives its exit code. */
export async function attach(
  instance: InstanceHandle,
  argv: string[],
  { tty, forwardInput, ...options }: AttachOptions,
): Promise<number> {
  const { stdin, stdout, stderr } = process;
  const { TERM } = process.env;
  const command = await instance.spawn(argv, {
    ...options,
    env: { ...(tty && TERM && { TERM }), ...options.env },
    terminal: tty ? terminalSize() : undefined,
  });

  // As for a local command, losing the reader is the end. Node.js restores the terminal at exit.
  for (const stream of [stdout, stderr]) {
    stream.once("error", () => process.exit(exitCodeFor("SIGPIPE")));
  }
  command.stdout.pipe(stdout);
  command.stderr.pipe(stderr);

  const raw = tty && stdin.isTTY;
  if (raw) enterRawMode();
  if (tty) {
    const screen = stdout.isTTY ? stdout : stderr;
    screen.on("resize", () => command.resize(terminalSize()));
  }
  // Input that cannot be read, such as that of nohup, counts as ended.
  if (forwardInput) stdin.on("error", () => command.stdin.end()).pipe(command.stdin);
  else command.stdin.end();

  try {
    await Promise.all([finished(command.stdout), finished(command.stderr)]);
    return (await command.wait()).code;
  } finally {
    if (raw) stdin.setRawMode(false);
    stdin.destroy();
  }
}

/** `setRawMode(false)` undoes all of this. */
function enterRawMode(): void {
  process.stdin.setRawMode(true);
  // Node.js leaves the terminal adding a carriage return to each newline, which garbles editors.
  spawnSync("stty", ["-opost"], { stdio: ["inherit", "ignore", "ignore"] });
}

function terminalSize(): TerminalSize {
  const { rows, columns } = process.stdout.isTTY ? process.stdout : process.stderr;
  return { rows: rows || 24, cols: columns || 80 };
}
