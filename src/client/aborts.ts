import { Code } from "@connectrpc/connect";
import { BaristaError, messageOf } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";

const sources = new WeakMap<AbortSignal, AbortSignal[]>();

/**
 * Aborts with the first of these. `AbortSignal.any` alone lets Node.js 20 collect a timeout that
 * nothing else holds, which then never fires.
 */
export function anyOf(...signals: (AbortSignal | undefined)[]): AbortSignal {
  const given = signals.filter((signal) => signal !== undefined);
  const any = AbortSignal.any(given);
  sources.set(any, given);
  return any;
}

/** Ends the wait for some work when the signal aborts, and leaves the work going on. */
export function unlessAborted<T>(work: Promise<T>, signal: AbortSignal | undefined): Promise<T> {
  if (!signal) return work;
  return new Promise((resolve, reject) => {
    const onAbort = () => reject(canceled(signal));
    signal.addEventListener("abort", onAbort);
    work.then(resolve, reject).finally(() => signal.removeEventListener("abort", onAbort));
    if (signal.aborted) onAbort();
  });
}

/** It works in a browser too. */
export function sleep(ms: number, signal?: AbortSignal): Promise<void> {
  let timer: ReturnType<typeof setTimeout>;
  const passed = new Promise<void>((resolve) => {
    timer = setTimeout(resolve, ms);
  });
  return unlessAborted(passed, signal).finally(() => clearTimeout(timer));
}

/** The error for a call that this signal has ended. */
export function canceled({ reason }: AbortSignal): BaristaError {
  const options = { code: Code.Canceled, cause: reason };
  return new BaristaError(ErrorReason.UNSPECIFIED, messageOf(reason), options);
}
