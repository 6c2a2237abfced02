import type { CallOptions } from "@connectrpc/connect";
import { invalid } from "../core/errors.js";
import type { Connection } from "./connection.js";

/** A Linux signal, by its number or by its name, as in `SIGINT` or `int`. */
export type Signal = string | number;

/** In the order of their numbers, from 1. Those of the client's own system may differ. */
const NAMES = [
  "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT",
  "CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS",
].flatMap((line) => line.split(" "));
const LAST_SIGNAL = 64;

export async function signalCommand(
  connection: Connection,
  { instanceId, processId }: { instanceId: string; processId: string },
  signal: Signal = "SIGTERM",
  options: CallOptions = {},
): Promise<void> {
  const request = { instanceId, processId, signal: numberOf(signal) };
  await connection.call(connection.rpc.signalProcess(request, options));
}

function numberOf(signal: Signal): number {
  const word = String(signal)
    .trim()
    .toUpperCase()
    .replace(/^-?(SIG)?/, "");
  const number = /^\d+$/.test(word) ? Number(word) : NAMES.indexOf(word) + 1;
  if (number >= 1 && number <= LAST_SIGNAL) return number;
  throw invalid(
    `"${signal}" is not a signal. Give a name such as TERM, or a number up to ${LAST_SIGNAL}.`,
  );
}
