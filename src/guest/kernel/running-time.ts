const TICK_MS = 50;

/**
 * Calls `expire` once the sandbox has run for `durationMs`, and returns a function that cancels it.
 * The monotonic clock jumps across a restore, so no wait counts for more than two ticks.
 */
export function afterRunningFor(
  durationMs: number,
  expire: () => void,
  tickMs = TICK_MS,
): () => void {
  let leftMs = durationMs;
  let timer: NodeJS.Timeout;
  const wait = () => {
    const since = performance.now();
    const tick = () => {
      leftMs -= Math.min(performance.now() - since, 2 * tickMs);
      if (leftMs > 0) wait();
      else expire();
    };
    timer = setTimeout(tick, Math.min(Math.ceil(leftMs), tickMs));
  };
  wait();
  return () => clearTimeout(timer);
}
