// How views get their data, and keep it fresh.
import { useEffect, useEffectEvent, useState } from "react";
import { Store, useStore } from "./store.js";

const REFRESH_MS = 5000;

/** Rises with each action, after which every view asks again. */
export const actionsDone = new Store(0);

const isVisible = new Store(!document.hidden);
document.addEventListener("visibilitychange", () => isVisible.set(!document.hidden));

export function pause(ms: number): Promise<void> {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

/**
 * Does the work again and again, and begins afresh when `key` changes. A hidden tab does nothing, since a
 * browser has only six connections to the node for all of its tabs.
 */
export function useRepeated(
  key: string,
  gapMs: number,
  work: (signal: AbortSignal) => Promise<void>,
): void {
  const isShown = useStore(isVisible);
  const run = useEffectEvent(work);
  useEffect(() => {
    if (!isShown) return;
    const ended = new AbortController();
    void (async () => {
      for (; !ended.signal.aborted; await pause(gapMs)) await run(ended.signal).catch(() => {});
    })();
    return () => ended.abort();
  }, [key, gapMs, isShown]);
}

export interface Query<T> {
  data?: T;
  error?: unknown;
}

/** `key` names what is loaded. A change of `version` loads it again, and meanwhile keeps what is there. */
export function useQuery<T>(
  key: string,
  load: (call: { signal: AbortSignal }) => Promise<T>,
  version: unknown = "",
): Query<T> {
  const [state, setState] = useState<Query<T> & { key?: string }>({});
  useRepeated(`${key} ${version} ${useStore(actionsDone)}`, REFRESH_MS, async (signal) => {
    const next = await load({ signal }).then(
      (data) => ({ key, data }),
      (error) => ({ key, error }),
    );
    if (!signal.aborted) setState(next);
  });
  return state.key === key ? state : {};
}
