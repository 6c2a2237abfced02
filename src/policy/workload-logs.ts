import { type InstanceRecord, idOf } from "../journal/records.js";
import { type Context, repeat, TICK_MS } from "./repeat.js";

/** The guest joins what is written meanwhile, so a workload that floods costs the node little. */
const GAP_MS = 10;

/** Copies a running workload's output to the host as it comes, so that it outlasts any end of the sandbox. */
export function followLogs(context: Context, record: InstanceRecord): Promise<void> {
  const { logs, sandboxes, clock } = context.services;
  const { signal } = context;

  async function* output(offset: bigint) {
    signal.throwIfAborted();
    const { client } = sandboxes.channelTo(record);
    for await (const message of client.watchWorkload({ offset }, { signal })) {
      yield message;
      await clock.sleep(GAP_MS, signal);
    }
  }

  return repeat(context, "logs", TICK_MS, () => logs.record(idOf(record), output));
}
