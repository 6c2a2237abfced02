import { type Background, SECOND_MS } from "../core/background.js";
import { InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import type { Journal } from "../journal/journal.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import type { Uses } from "./uses.js";

/** Of one processor. An idle sandbox takes a few per cent. */
const BUSY_SHARE = 0.1;
const GAP_MS = SECOND_MS / 2;

interface Needs {
  journal: Journal;
  sandboxes: Sandboxes;
  uses: Uses;
}

/** Restarts the TTL of each instance with `awake_while_busy` that has a command and uses the processor. */
export function keepBusyAwake({ journal, sandboxes, uses }: Needs, background: Background): void {
  const { clock, signal } = background;
  const watched = new Map<string, InstanceRecord>();

  async function hasCommand(record: InstanceRecord): Promise<boolean> {
    const ask = async () =>
      sandboxes.channelTo(record).client.listProcesses({}, { signal, timeoutMs: GAP_MS });
    const reply = await ask().catch(() => {});
    // A guest that does not answer in time is at work on something.
    return !reply || reply.processes.some(({ exit }) => !exit);
  }

  async function watch(record: InstanceRecord): Promise<void> {
    const id = idOf(record);
    const isWatched = () => watched.get(id) === record && !signal.aborted;
    const measure = async () => sandboxes.runtimeOf(record).usage(id);
    let last: { cpuSeconds: number; atMs: number } | undefined;
    for (; isWatched(); await background.sleep(GAP_MS)) {
      const usage = await measure().catch(() => undefined);
      const now = usage && { cpuSeconds: usage.cpuSeconds, atMs: clock.now() };
      const share =
        now && last && ((now.cpuSeconds - last.cpuSeconds) * SECOND_MS) / (now.atMs - last.atMs);
      last = now;
      if ((share ?? 0) >= BUSY_SHARE && isWatched() && (await hasCommand(record))) uses.touch(id);
    }
  }

  function observe(record: InstanceRecord): void {
    const { state, policy } = record.instance;
    if (state !== InstanceState.RUNNING || !policy?.awakeWhileBusy) watched.delete(idOf(record));
    else if (!watched.has(idOf(record))) {
      watched.set(idOf(record), record);
      void watch(record);
    }
  }
  journal.on("instance", observe);
  journal.read.instances([InstanceState.RUNNING]).forEach(observe);
}
