/** On a node that always has a wake in progress, a background job still gets this share of the time. */
const MAX_WAIT_MS = 2000;
const WORK_BETWEEN_WAITS_MS = 200;
const POLL_INTERVAL_MS = 20;

/** Each flag is one number that both threads share. Only a background job has `waking`. */
export interface Flags {
  cancelled: Int32Array;
  waking?: Int32Array;
}

/** Makes a job's `throttle`. */
export function createThrottle(
  { cancelled, waking }: Flags,
  nowMs = () => performance.now(),
  wait: (ms: number) => unknown = (ms) => Atomics.wait(cancelled, 0, 0, ms),
): () => void {
  let worksUntil = 0;
  return () => {
    const began = nowMs();
    for (let now = began; !Atomics.load(cancelled, 0); now = nowMs()) {
      if (now - began > MAX_WAIT_MS) worksUntil = now + WORK_BETWEEN_WAITS_MS;
      if (!waking || !Atomics.load(waking, 0) || now < worksUntil) return;
      wait(POLL_INTERVAL_MS);
    }
    throw new Error("The job was cancelled.");
  };
}
