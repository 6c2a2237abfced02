import { withDeadline } from "../core/deadline.js";
import { BaristaError } from "../core/errors.js";
import { displayName, wrongState } from "../core/states.js";
import type { Admission, Trigger } from "../engine/verb.js";
import { ErrorReason, EventType, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Capacity } from "../instances/admission/capacity.js";
import { nextChange } from "../instances/readiness.js";
import type { Lifecycle } from "../instances/verbs/index.js";
import type { Journal } from "../journal/journal.js";
import type { InstanceRecord } from "../journal/records.js";
import { idOf } from "../journal/records.js";
import type { Uses } from "./uses.js";

const READY_TIMEOUT_MS = 60_000;
const OVERTAKEN = new Error("It is no longer paused.");

/** A checkpoint is soon over, and is not meant to be noticed. */
const BRIEF = [InstanceState.CHECKPOINTING];
const UNTIL_RESUMED = [
  ...BRIEF,
  InstanceState.STARTING,
  InstanceState.PAUSING,
  InstanceState.PAUSED,
  InstanceState.RESUMING,
];

/** Somebody's need of a running instance. */
export interface Use {
  /** Completes "Cannot ... the instance". */
  action: string;
  /** What the event says woke the instance. Without it, the use wakes nothing. */
  wakeReason?: string;
  /** Waits until somebody else resumes a paused instance. The default is to refuse. */
  waitsOutPause?: boolean;
  needsReady?: boolean;
  /** Only looks at the instance, and so neither restarts its TTL nor holds off its sleep. */
  isPassive?: boolean;
  /** Aborts when the use is over. Until then the instance is not idle. */
  signal: AbortSignal;
}

/** Has uses wait until their instance runs, and resumes it once however many they are. */
export class Waker {
  readonly #resumes = new Map<string, Promise<void>>();

  constructor(
    private readonly parts: Lifecycle & { journal: Journal; uses: Uses; capacity: Capacity },
  ) {}

  /** Calls `begin` at a moment when the instance runs, and no operation has been admitted to end that. */
  async whenRunning<T>(id: string, use: Use, begin: (record: InstanceRecord) => T): Promise<T> {
    const { journal, uses } = this.parts;
    const { signal, wakeReason } = use;
    const waitedOut = wakeReason || use.waitsOutPause ? UNTIL_RESUMED : BRIEF;
    // The hold comes before the look at the state, and a timed pause looks for holds in the transaction
    // that admits it. So either this use holds that pause off, or it sees the pause and waits it out.
    if (!use.isPassive) uses.hold(id, signal);
    for (;;) {
      while (journal.isWriting(id)) await journal.commit(() => {});
      signal.throwIfAborted();
      const record = journal.read.instance(id);
      const { state, ready } = record.instance;
      if (state === InstanceState.PAUSED && wakeReason) await this.#resumeOnce(id, wakeReason);
      else if (waitedOut.includes(state)) await nextChange(this.parts.journal, id, signal);
      else if (state !== InstanceState.RUNNING) {
        throw wrongState(record.instance, use.action, ErrorReason.GUEST_UNREACHABLE);
      } else if (use.needsReady && !ready) await this.#untilReady(record, signal);
      else {
        // A workload that has just woken may have declared itself idle, knowing nothing of this use.
        if (!use.isPassive) uses.noteWork(id);
        return begin(record);
      }
    }
  }

  #resumeOnce(id: string, cause: string): Promise<void> {
    const resuming =
      this.#resumes.get(id) ?? this.#resume(id, cause).finally(() => this.#resumes.delete(id));
    this.#resumes.set(id, resuming);
    return resuming;
  }

  /** It also returns when another operation came first, after which the state is worth a new look. */
  async #resume(value: string, cause: string): Promise<void> {
    const { engine, verbs, capacity } = this.parts;
    const trigger: Trigger = (admission) => {
      if (admission.tx.read.instance(value).instance.state !== InstanceState.PAUSED)
        throw OVERTAKEN;
      noteWake(admission, capacity, value, cause);
    };
    const operation = await engine
      .submit(
        verbs.resume,
        { target: { case: "instanceId", value } },
        { trigger, queueMs: Infinity },
      )
      .catch((caught) => (caught === OVERTAKEN ? undefined : Promise.reject(caught)));
    if (!operation) return;
    await engine.untilDone(operation).catch(({ reason, message }: BaristaError) => {
      throw new BaristaError(reason, `The resume failed: ${message}`);
    });
  }

  async #untilReady(record: InstanceRecord, signal: AbortSignal): Promise<void> {
    await withDeadline(READY_TIMEOUT_MS, signal, (patience) =>
      nextChange(this.parts.journal, idOf(record), patience),
    ).catch(() => {
      const message = `The ready command of ${displayName(record.instance)} has not passed in ${READY_TIMEOUT_MS / 1000} s. "barista logs" shows the workload's output.`;
      throw new BaristaError(ErrorReason.GUEST_UNREACHABLE, message);
    });
  }
}

/** The part of a trigger that says why the node itself wakes an instance. */
export function noteWake(
  { tx, draft }: Admission,
  capacity: Capacity,
  instanceId: string,
  cause: string,
) {
  if (capacity.isDrained) {
    // The host may be about to go down, and would take the memory with it.
    const message = `The node has been drained, so it wakes nothing until it restarts or a client resumes an instance.`;
    throw new BaristaError(ErrorReason.NODE_DRAINING, message);
  }
  draft.notes.trigger = cause;
  tx.emit({ type: EventType.WAKE_FIRED, instanceId, opId: draft.operation.opId, message: cause });
}
