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
