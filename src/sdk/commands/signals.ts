import type { CallOptions } from "@connectrpc/connect";
import type { Connection } from "../../client/connection.js";
import { invalid } from "../../core/errors.js";
import { LAST_SIGNAL, signalNumber } from "../../core/signals.js";

/** A Linux signal, by its number or by its name, as in `SIGINT` or `int`. */
export type Signal = string | number;

export async function signalCommand(
  connection: Connection,
  { instanceId, processId }: { instanceId: string; processId: string },
  signal: Signal = "SIGTERM",
  options: CallOptions = {},
): Promise<void> {
  const request = { instanceId, processId, signal: numberOf(signal) };
  await connection.rpc.signalProcess(request, options);
}

function numberOf(signal: Signal): number {
  const number = signalNumber(String(signal));
  if (number) return number;
  throw invalid(
    `"${signal}" is not a signal. Give a name such as TERM, or a number up to ${LAST_SIGNAL}.`,
  );
}
