import pLimit from "p-limit";
import type { Background } from "../core/background.js";
import { isUp } from "../core/states.js";
import { EventType, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { idOf } from "../journal/records.js";
import type { LogStore } from "../logs/log-store.js";
import { LimitReporter } from "./limits.js";
import { MemoryDebt } from "./memory-debt.js";
import type { QuestionsNeeds } from "./questions.js";
import { Questions } from "./questions.js";
import type { WatchNeeds } from "./watch.js";
import { recordDeath, Watch } from "./watch.js";
import { whileRunning } from "./while-running.js";
import { followLogs } from "./workload-logs.js";

const AT_ONCE = 8;

type Needs = WatchNeeds & QuestionsNeeds & { logs: Pick<LogStore, "record"> };

/** Watches each running instance, copies its output, and answers its workload. */
export function supervise(needs: Needs, background: Background): void {
  const { journal } = needs;
  const turns = { substrate: pLimit(AT_ONCE), probe: pLimit(AT_ONCE), limits: pLimit(AT_ONCE) };
  // These outlast a watch, so that a checkpoint or a pause does not reset them.
  const reporters = new Map<string, LimitReporter>();
  const debts = new Map<string, MemoryDebt>();
  const questions = new Map<string, Questions>();

  journal.on("event", ({ type, instanceId, state }) => {
    if (type !== EventType.STATE_CHANGED) return;
    if (!isUp(state)) debts.delete(instanceId);
    if (state === InstanceState.STOPPED || state === InstanceState.DESTROYED)
      reporters.delete(instanceId);
    if (state === InstanceState.DESTROYED) questions.delete(instanceId);
  });
  whileRunning(journal, background, (running) => {
    const id = idOf(running.record);
    function kept<T>(map: Map<string, T>, fresh: T): T {
      const value = map.get(id) ?? fresh;
      map.set(id, value);
      return value;
    }
    const reporter = kept(reporters, new LimitReporter(journal, background.clock));
    new Watch(needs, running, turns, reporter, kept(debts, new MemoryDebt())).begin();
    void followLogs(needs, running);
    void kept(questions, new Questions(needs, background.clock)).answerWhile(running);
  });
}

/** Stops the instances whose sandboxes ended while no node was watching, as in a power cut. */
export async function stopTheDead(needs: WatchNeeds, signal: AbortSignal): Promise<void> {
  const { journal, sandboxes, engine } = needs;
  const stopping = journal.read.instances([InstanceState.RUNNING]).map(async (record) => {
    if (await sandboxes.runtimeOf(record).isAlive(idOf(record))) return;
    await recordDeath(needs, record, signal);
    await engine.idle(idOf(record));
  });
  // A substrate that is down gives no verdict. The watches ask it again.
  await Promise.allSettled(stopping);
}
