import { spawnSync } from "node:child_process";
import { finished } from "node:stream/promises";
import { exitCodeFor } from "../core/exit-code.js";
import type { CommandHandle, TerminalSize } from "../sdk/index.js";
import { detachKeys } from "./detach-keys.js";

export interface Joining {
  /** How to reattach to the command. */
  hint: string;
  forwardInput: boolean;
  /** Whether the end of this process's input is the end of the command's. */
  endInput: boolean;
  /** Whether this process started the command. If so, signals are forwarded; otherwise they only detach. */
  isOwn: boolean;
}

/** Joins a command to this process's standard streams, and returns the exit code for this process. */
export async function join(command: CommandHandle, joining: Joining): Promise<number> {
  const { stdin, stdout, stderr } = process;
  const { hint, forwardInput, endInput, isOwn } = joining;
  let leftWith: number | undefined;
  const leave = (code: number) => {
    leftWith ??= code;
    void command.detach();
  };

  const warn = () =>
    stderr.write(`warning: the command may still be running. To reattach: ${hint}\n`);
  // Node.js restores the terminal at exit.
  const onReaderGone = async () => {
    await (isOwn ? command.kill("SIGKILL").catch(warn) : command.detach());
    process.exit(exitCodeFor("SIGPIPE"));
  };
  for (const stream of [stdout, stderr]) stream.once("error", onReaderGone);
  process.on("SIGHUP", () => command.detach().then(() => process.exit(exitCodeFor("SIGHUP"))));
  for (const signal of ["SIGINT", "SIGTERM"] as const) {
    // A second signal finds no handler, and ends this process whatever the command does.
    process.once(signal, () => {
      if (isOwn) command.kill(signal).catch(() => leave(exitCodeFor(signal)));
      else leave(exitCodeFor(signal));
    });
  }

  let reportedBytes = 0;
  const reportDropped = () => {
    const bytes = command.droppedBytes - reportedBytes;
    if (bytes > 0)
      stderr.write(`warning: ${bytes} bytes of output were dropped while nobody read it\n`);
    reportedBytes += bytes;
  };
  reportDropped();
  command.stdout.pipe(stdout);
  command.stderr.pipe(stderr);

  const raw = command.pty && forwardInput && stdin.isTTY;
  if (raw) enterRawMode();
  if (command.pty) {
    const screen = stdout.isTTY ? stdout : stderr;
    screen.on("resize", () => command.resize(terminalSize()));
    if (raw && !isOwn) command.resize(terminalSize());
  }
  const endStdin = () => endInput && command.stdin.end();
  if (forwardInput) {
    // Input that cannot be read, such as that of nohup, counts as ended. A terminal that goes away does not.
    if (!raw) stdin.on("end", endStdin);
    stdin.on("error", raw ? () => {} : endStdin);
    (raw ? stdin.pipe(detachKeys(() => leave(0))) : stdin).pipe(command.stdin, { end: false });
  } else {
    endStdin();
  }

  try {
    await Promise.all([finished(command.stdout), finished(command.stderr)]);
    if (leftWith !== undefined) return leftWith;
    const { code, killReason } = await command.wait();
    if (killReason) stderr.write(`${raw ? "\r" : ""}A process was killed: ${killReason}.\n`);
    return code;
  } finally {
    if (raw) stdin.setRawMode(false);
    stdin.destroy();
    reportDropped();
    if (leftWith !== undefined)
      stderr.write(`\nThe command is still running. To reattach: ${hint}\n`);
  }
}

/** `setRawMode(false)` undoes all of this. */
function enterRawMode(): void {
  process.stdin.setRawMode(true);
  // Node.js leaves the terminal adding a carriage return to each newline, which garbles editors.
  spawnSync("stty", ["-opost"], { stdio: ["inherit", "ignore", "ignore"] });
}

export function terminalSize(): TerminalSize {
  const { rows, columns } = process.stdout.isTTY ? process.stdout : process.stderr;
  return { rows: rows || 24, cols: columns || 80 };
}
