import { SECOND_MS } from "../core/background.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import { idOf } from "../journal/records.js";
import type { LogStore } from "../logs/log-store.js";
import type { Running } from "./while-running.js";

/** The guest joins what is written meanwhile, so a workload that floods costs the node little. */
const GAP_MS = 10;

/** Copies a running workload's output to the host as it comes, so that it outlasts any end of the sandbox. */
export async function followLogs(
  { logs, sandboxes }: { logs: Pick<LogStore, "record">; sandboxes: Sandboxes },
  { record, background, settled }: Running,
): Promise<void> {
  const { clock, signal } = background;

  async function* output(offset: bigint) {
    signal.throwIfAborted();
    const { client } = sandboxes.channelTo(record);
    // Leaving the loop would not end the call, and the guest would wait for this reader for ever.
    const left = new AbortController();
    const call = { signal: AbortSignal.any([signal, left.signal]) };
    try {
      for await (const message of client.watchWorkload({ offset }, call)) {
        yield message;
        await clock.sleep(GAP_MS, signal);
      }
    } finally {
      left.abort();
    }
  }

  await settled;
  return background.repeat("logs", SECOND_MS, () => logs.record(idOf(record), output));
}
