import type { Clock } from "./clock.js";

/** Runs work with a signal that aborts with `signal`, or when the time is up. */
export async function withDeadline<T>(
  timeoutMs: number,
  signal: AbortSignal,
  work: (signal: AbortSignal) => Promise<T>,
): Promise<T> {
  // AbortSignal.timeout would do, but Node.js 20 may collect it before it fires.
  const timeout = new AbortController();
  const expire = () => timeout.abort(new Error(`no answer within ${timeoutMs / 1000} s`));
  const timer = setTimeout(expire, timeoutMs);
  try {
    return await work(AbortSignal.any([signal, timeout.signal]));
  } finally {
    clearTimeout(timer);
  }
}

/** Like `withDeadline`, on a clock that a simulation may own. `reason` is what the signal aborts with. */
export async function withTimeout<T>(
  clock: Clock,
  timeoutMs: number,
  reason: Error,
  work: (timeout: AbortSignal) => Promise<T>,
): Promise<T> {
  const [timeout, finished] = [new AbortController(), new AbortController()];
  // A longer delay would overflow the timer and fire at once.
  if (timeoutMs < 2 ** 31) {
    clock.sleep(timeoutMs, finished.signal).then(
      () => timeout.abort(reason),
      () => {},
    );
  }
  return work(timeout.signal).finally(() => finished.abort());
}
