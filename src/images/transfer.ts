import { spawn } from "node:child_process";
import { once } from "node:events";
import { readIfPresent } from "../host/files.js";
import { findProgram, missingProgram, SEARCH_PATH } from "../host/programs.js";

const TICK_MS = 1000;
const MAX_OUTPUT_BYTES = 4 << 20;
/** A Go program that is only waiting still writes a few bytes to itself. */
const IDLE_BYTES = 4096;

export interface TransferOptions {
  cwd: string;
  signal: AbortSignal;
  /** The program is killed when it has moved no data for this long. */
  stallMs: number;
  /** Text for stdin. */
  input?: string;
  /** Called every second with how much the program has written. */
  onTick(writtenBytes: number): void;
}

/** The program ran and failed. The message is what it said. */
export class TransferFailure extends Error {}

/**
 * Runs one of a pull's programs and returns its stdout. An image may take any time to arrive, so it
 * has only an idle timeout. The program never outlives this call or this process, which makes it
 * safe to remove the folder that it wrote to.
 */
export async function transfer(
  program: string,
  args: string[],
  { cwd, signal, stallMs, input, onTick }: TransferOptions,
): Promise<Buffer> {
  signal.throwIfAborted();
  const path = findProgram(program);
  if (!path) throw missingProgram(program);
  const child = spawn("setpriv", ["--pdeathsig=KILL", "--", path, ...args], {
    env: { ...process.env, PATH: SEARCH_PATH, LC_ALL: "C" },
    stdio: "pipe",
    cwd,
    detached: true,
  });
  // A program that exits without reading its input is judged by its exit status.
  child.stdin.on("error", () => {}).end(input);

  let killedFor: unknown;
  const kill = (reason: unknown) => {
    killedFor ??= reason;
    if (!child.pid || child.exitCode !== null || child.signalCode !== null) return;
    // The whole group, because a credential helper starts programs of its own.
    process.kill(-child.pid, "SIGKILL");
  };
  const abort = () => kill(signal.reason);
  signal.addEventListener("abort", abort);

  const stdout: Buffer[] = [];
  let stdoutBytes = 0;
  let stderr = "";
  child.stdout.on("data", (chunk: Buffer) => {
    stdoutBytes += chunk.length;
    if (stdoutBytes <= MAX_OUTPUT_BYTES) stdout.push(chunk);
    else kill(new TransferFailure(`${program} printed more than ${MAX_OUTPUT_BYTES} bytes`));
  });
  child.stderr.on("data", (chunk: Buffer) => {
    stderr = (stderr + chunk).slice(-4096);
  });

  let last = { movedBytes: 0, atMs: performance.now() };
  const watch = async () => {
    const io = await readIfPresent(`/proc/${child.pid}/io`);
    if (!io || child.exitCode !== null) return;
    const writtenBytes = Number(/^wchar: (\d+)/m.exec(io)?.[1]);
    const movedBytes = writtenBytes + Number(/^rchar: (\d+)/m.exec(io)?.[1]);
    if (movedBytes > last.movedBytes + IDLE_BYTES) last = { movedBytes, atMs: performance.now() };
    if (performance.now() - last.atMs < stallMs) onTick(writtenBytes);
    else kill(new TransferFailure(`it stalled, with no data for ${stallMs / 1000} s`));
  };
  const ticker = setInterval(() => watch().catch(kill), TICK_MS);

  try {
    const [code, killedBy] = await once(child, "close");
    if (killedFor) throw killedFor;
    if (code === 0) return Buffer.concat(stdout);
    // Credential helpers complain on stdout.
    const said = stderr.trim() || Buffer.concat(stdout).subarray(0, 200).toString();
    throw new TransferFailure(lastLogLine(said) || `${program} ended with ${code ?? killedBy}`);
  } finally {
    clearInterval(ticker);
    signal.removeEventListener("abort", abort);
  }
}

/** The final log line, without its time, level and quoting. */
function lastLogLine(stderr: string): string {
  const line = stderr.trim().split("\n").at(-1) ?? "";
  const message = /level=\w+ msg="(.*)"/.exec(line)?.[1] ?? line.replace(/^\s*⨯ /, "");
  return message.replaceAll('\\"', '"').replaceAll("\\n", " ").trim();
}
