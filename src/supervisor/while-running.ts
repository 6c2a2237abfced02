import { Background } from "../core/background.js";
import { EventType, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../journal/journal.js";
import type { InstanceRecord } from "../journal/records.js";
import { idOf } from "../journal/records.js";

/** After a restore, calls that are not urgent wait this long, so that waiting requests go first. */
const QUIET_MS = 500;

/** The time from when an instance becomes RUNNING until its next change of state. */
export interface Running {
  record: InstanceRecord;
  /** Its signal aborts at that change. */
  background: Background;
  /** Resolves once the agent may be asked for what is not urgent. It never rejects. */
  settled: Promise<void>;
}

/** Calls `begin` each time that an instance becomes RUNNING, and for those that are. */
export function whileRunning(
  journal: Journal,
  { clock, log, signal }: Background,
  begin: (running: Running) => void,
): void {
  const restored = new Set<string>();
  const ends = new Map<string, AbortController>();

  function update(instanceId: string, state: InstanceState): void {
    ends.get(instanceId)?.abort();
    ends.delete(instanceId);
    const isRestored = restored.delete(instanceId);
    if (state !== InstanceState.RUNNING || signal.aborted) return;
    const end = new AbortController();
    ends.set(instanceId, end);
    const background = new Background(clock, log, end.signal);
    const settled = isRestored ? background.sleep(QUIET_MS) : Promise.resolve();
    begin({ record: journal.read.instance(instanceId), background, settled });
  }

  journal.on("event", ({ type, instanceId, state }) => {
    if (type === EventType.RESTORED) restored.add(instanceId);
    if (type === EventType.STATE_CHANGED) update(instanceId, state);
  });
  for (const record of journal.read.instances([InstanceState.RUNNING]))
    update(idOf(record), InstanceState.RUNNING);
  signal.addEventListener("abort", () => {
    for (const end of ends.values()) end.abort();
  });
}
