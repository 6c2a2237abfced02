import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import type { Background } from "../core/background.js";
import { BaristaError, messageOf } from "../core/errors.js";
import { required } from "../core/required.js";
import { HOLDING_STATES, isUp, RESTING_STATES } from "../core/states.js";
import { endOf } from "../engine/progress.js";
import type { Trigger } from "../engine/verb.js";
import type { Operation } from "../gen/barista/node/v1alpha1/node_pb.js";
import { ErrorReason, EventType, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Capacity } from "../instances/admission/capacity.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import type { Lifecycle } from "../instances/verbs/index.js";
import type { Journal } from "../journal/journal.js";
import type { InstanceRecord } from "../journal/records.js";
import { idOf } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";
import type { Action, Ending, History } from "./next-action.js";
import { nextAction } from "./next-action.js";
import { TimerQueue } from "./timer-queue.js";
import type { Uses } from "./uses.js";
import { noteWake } from "./waker.js";

const STOP_GRACE_SECONDS = 10;
const RETRY_MS = 1000;
const OUTAGE_GAP_MS = { first: 10_000, longest: 600_000 };
const OUTAGES = [ErrorReason.FLEET_UNAVAILABLE, ErrorReason.OBJECT_STORE_UNAVAILABLE];
const OVERTAKEN = new Error("The action is no longer due.");

interface Parts extends Lifecycle {
  journal: Journal;
  uses: Uses;
  sandboxes: Sandboxes;
  capacity: Capacity;
}

/** Keeps a timer for each instance's next action, and carries the action out when it is due. */
export class Scheduler {
  readonly #timers: TimerQueue;
  readonly #histories = new Map<string, History & { lastRefusal?: string }>();
  readonly #outageGapsMs = new Map<string, number>();
  readonly #acting = new Set<string>();

  constructor(
    private readonly parts: Parts,
    private readonly background: Background,
  ) {
    this.#timers = new TimerQueue(background.clock);
  }

  start(): void {
    const { journal, uses } = this.parts;
    const follow = (record: InstanceRecord) => {
      uses.observe(record);
      this.#schedule(record);
    };
    journal.on("instance", follow);
    uses.on("idle", (instanceId) => this.#timers.set(instanceId, 0));
    journal.read.instances(HOLDING_STATES).forEach(follow);
    journal.read.instancesWithTimes().forEach(follow);
    void this.#timers.run((instanceId) => void this.#fire(instanceId), this.background.signal);
  }

  #next(record: InstanceRecord): Action | undefined {
    const id = idOf(record);
    return nextAction(
      record,
      this.parts.uses.of(id),
      this.#historyOf(id),
      this.background.clock.now(),
    );
  }

  #historyOf(instanceId: string) {
    const history = this.#histories.get(instanceId) ?? { warnedOfMs: {}, retryAtMs: {} };
    this.#histories.set(instanceId, history);
    return history;
  }

  #schedule(record: InstanceRecord): void {
    const action = this.#next(record);
    this.#timers.set(idOf(record), action?.atMs);
    // A checkpoint suspends the actions, and must not bring a warning again.
    if (!action && !isUp(record.instance.state)) this.#histories.delete(idOf(record));
  }

  /** A use may have put the action off since the timer was set, so the decision is made again. */
  async #fire(instanceId: string): Promise<void> {
    const { read } = this.parts.journal;
    const { clock, log } = this.background;
    if (this.#acting.has(instanceId)) return;
    this.#acting.add(instanceId);
    try {
      const record = read.instance(instanceId);
      const action = this.#next(record);
      if (action && action.atMs <= clock.now()) {
        await this.#act(record, action).catch((caught) => this.#putOff(instanceId, action, caught));
      }
      this.#schedule(read.instance(instanceId));
    } catch (error) {
      log.warn({ instanceId, error: messageOf(error) }, "a timed action failed");
      this.#timers.set(instanceId, clock.now() + RETRY_MS);
    } finally {
      this.#acting.delete(instanceId);
    }
  }

  async #act(record: InstanceRecord, action: Action): Promise<unknown> {
    const { journal } = this.parts;
    const instanceId = idOf(record);
    const { kind } = action;
    if (kind === "warn") return this.#warn(record, action);
    if (kind === "clear") return journal.commit((tx) => this.#clear(tx, record, action));
    const { opId } = await (kind === "resume" || kind === "start"
      ? this.#wake(instanceId, action)
      : this.#end(record, action, kind));
    this.#repeatAfterOutage(instanceId, opId, action).catch(() => {});
    return undefined;
  }

  #wake(instanceId: string, action: Action): Promise<Operation> {
    const { engine, verbs, capacity } = this.parts;
    const { cause, kind } = action;
    const trigger: Trigger = (admission) => {
      this.#claimIfDue(admission.tx, instanceId, action);
      noteWake(admission, capacity, instanceId, cause);
    };
    const target = { case: "instanceId", value: instanceId } as const;
    return kind === "start"
      ? engine.submit(verbs.start, { instanceId }, { trigger })
      : engine.submit(verbs.resume, { target }, { trigger });
  }

  /** An alarm or a deadline has been cleared, and nobody is there to repeat what etcd or the bucket has failed. */
  async #repeatAfterOutage(instanceId: string, opId: string, { cause }: Action): Promise<void> {
    const { journal } = this.parts;
    if (cause !== "the alarm" && cause !== "the deadline") return;
    const { error } = await endOf(journal, opId, this.background.signal);
    const gapMs = this.#outageGapsMs.get(instanceId) ?? OUTAGE_GAP_MS.first;
    this.#outageGapsMs.delete(instanceId);
    if (!error || !OUTAGES.includes(error.reason)) return;
    this.#outageGapsMs.set(instanceId, Math.min(2 * gapMs, OUTAGE_GAP_MS.longest));
    await journal.commit((tx) => {
      const { instance } = tx.edit(instanceId);
      const time = timestampFromMs(tx.nowMs + gapMs);
      if (!RESTING_STATES.includes(instance.state)) return;
      if (cause === "the alarm") instance.wakeAt ??= time;
      else required(instance.policy, "a policy").deadline ??= time;
    });
  }

  /**
   * Throws unless the action is still due in the transaction that acts on it, so a use or a change that
   * came in between wins. A deadline or an alarm is cleared there, and so fires once whatever crashes.
   */
  #claimIfDue(tx: Transaction, instanceId: string, { cause, kind }: Action): void {
    const record = tx.edit(instanceId);
    const now = this.#next(record);
    if (now?.cause !== cause || now.kind !== kind || now.atMs > tx.nowMs) throw OVERTAKEN;
    if (cause === "the alarm") record.instance.wakeAt = undefined;
    if (cause === "the deadline") required(record.instance.policy, "a policy").deadline = undefined;
  }

  async #warn(record: InstanceRecord, { cause, ending, endMs }: Action & { kind: "warn" }) {
    const instanceId = idOf(record);
    await this.parts.journal.commit((tx) => {
      const seconds = Math.max(0, Math.round((endMs - tx.nowMs) / 1000));
      const message = `${cause} will ${this.#possible(record, ending)} the instance in ${seconds} s`;
      tx.emit({ type: EventType.TTL_WARNING, instanceId, message });
    });
    this.#historyOf(instanceId).warnedOfMs[cause] = endMs;
  }

  #clear(tx: Transaction, record: InstanceRecord, action: Action): void {
    const instanceId = idOf(record);
    this.#claimIfDue(tx, instanceId, action);
    if (action.cause !== "the alarm") return;
    if (tx.edit(instanceId).instance.state === InstanceState.FAILED) {
      const message = "the alarm did not wake the instance, because it is FAILED";
      tx.emit({ type: EventType.DEGRADATION, instanceId, message });
    } else {
      // Otherwise it could fall asleep the next moment, with no alarm left to wake it.
      this.parts.uses.touch(instanceId);
      this.parts.uses.noteWork(instanceId);
      tx.emit({ type: EventType.WAKE_FIRED, instanceId, message: action.cause });
    }
  }

  #end(record: InstanceRecord, action: Action, asked: Ending): Promise<Operation> {
    const { engine, verbs } = this.parts;
    const instanceId = idOf(record);
    const { cause } = action;
    const ending = this.#possible(record, asked);
    const trigger: Trigger = ({ tx, draft }) => {
      this.#claimIfDue(tx, instanceId, action);
      draft.notes.trigger = cause;
      const about = { instanceId, opId: draft.operation.opId };
      tx.emit(
        cause === "the idle declaration"
          ? { ...about, type: EventType.IDLE_FIRED, message: "the workload is idle" }
          : { ...about, type: EventType.TTL_WARNING, message: `${cause} has passed` },
      );
      if (ending === asked) return;
      const message = `the ${record.instance.runtime} runtime cannot keep memory, so ${cause} stops the instance and does not pause it`;
      draft.operation.degraded = message;
      tx.emit({ ...about, type: EventType.DEGRADATION, message });
    };
    const { keepSnapshots } = record.instance.policy ?? {};
    // Each verb takes the fields that it has.
    const request = { instanceId, graceSeconds: STOP_GRACE_SECONDS, keepSnapshots };
    const verb = verbs[ending];
    return engine.submit<typeof verb.request>(verb, request, { trigger });
  }

  #possible(record: InstanceRecord, ending: Ending): Ending {
    if (ending !== "pause") return ending;
    return this.parts.sandboxes.runtimeOf(record).capabilities.memorySnapshot ? "pause" : "stop";
  }

  /** An action that is refused is tried again, and the refusal is reported once. */
  async #putOff(instanceId: string, { cause, kind }: Action, caught: unknown): Promise<void> {
    if (caught === OVERTAKEN) return;
    const history = this.#historyOf(instanceId);
    history.retryAtMs[cause] = this.background.clock.now() + RETRY_MS;
    const { reason, message } = BaristaError.from(caught);
    const refusal = `${cause} ${reason}`;
    if (reason === ErrorReason.CONCURRENT_OPERATION || refusal === history.lastRefusal) return;
    const what = cause === "the alarm" ? cause : `the ${kind} for ${cause}`;
    await this.parts.journal.degrade(instanceId, `${what} must wait: ${message}`);
    history.lastRefusal = refusal;
  }
}
