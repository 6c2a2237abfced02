import { messageOf } from "../core/errors.js";
import { EventType } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Engine } from "../instances/engine.js";
import type { Services } from "../instances/services.js";

export const TICK_MS = 1000;

/** What a policy works with. */
export interface Context {
  services: Services;
  engine: Engine;
  /** Aborted when the policy is to end. */
  signal: AbortSignal;
}

/**
 * Runs a check again and again. One that returns a number waits that long, and not the usual gap. A failure is no
 * verdict: it is logged when it is new, and the check is tried again.
 */
export async function repeat(
  { services: { clock, log }, signal }: Context,
  name: string,
  gapMs: number,
  check: () => Promise<unknown>,
): Promise<void> {
  let lastFailure = "";
  while (!signal.aborted) {
    let waitMs = gapMs;
    try {
      const asked = await check();
      if (typeof asked === "number") waitMs = asked;
      lastFailure = "";
    } catch (caught) {
      const error = messageOf(caught);
      if (error !== lastFailure && !signal.aborted)
        log.warn({ check: name, error }, "check failed");
      lastFailure = error;
    }
    await clock.sleep(waitMs, signal).catch(() => {});
  }
}

/** Reports a shortfall that belongs to no operation. */
export function degrade({ journal }: Services, instanceId: string, message: string): Promise<void> {
  return journal.commit((tx) => tx.emit({ type: EventType.DEGRADATION, instanceId, message }));
}
