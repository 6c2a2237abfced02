import { withDeadline } from "../core/deadline.js";
import { BaristaError } from "../core/errors.js";
import { displayName, wrongState } from "../core/states.js";
import type { Admission, Trigger } from "../engine/verb.js";
import { ErrorReason, EventType, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Capacity } from "../instances/admission/capacity.js";
import { nextChange } from "../instances/readiness.js";
import type { Sandboxes } from "../instances/sandboxes.js";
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
  /** Begins as soon as the workload can serve, while the resume that it has caused is still being journaled. */
  beginsEarly?: boolean;
  /** Aborts when the use is over. Until then the instance is not idle. */
  signal: AbortSignal;
}

interface Resume {
  /** It also resolves when another operation came first, after which the state is worth a new look. */
  ended: Promise<void>;
  /** Gives true if the workload can serve before that. */
  servesEarly: Promise<boolean>;
}

/** Has uses wait until their instance runs, and resumes it once however many they are. */
export class Waker {
  readonly #resumes = new Map<string, Resume>();
  /** By operation. */
  readonly #onServing = new Map<string, () => void>();

  constructor(
    private readonly parts: Lifecycle & {
      journal: Journal;
      uses: Uses;
      capacity: Capacity;
      sandboxes: Sandboxes;
    },
  ) {
    parts.sandboxes.on("serving", (opId) => this.#onServing.get(opId)?.());
  }

  /**
   * Calls `begin` at a moment when the instance runs, and no operation has been admitted to end that.
   * A use that begins early must await `resumed` before it shows a result, or its client could find
   * the instance still RESUMING.
   */
  async whenRunning<T>(
    id: string,
    use: Use,
    begin: (record: InstanceRecord, resumed?: Promise<void>) => T,
  ): Promise<T> {
    const { journal, uses } = this.parts;
    const { signal, wakeReason } = use;
    const waitedOut = wakeReason || use.waitsOutPause ? UNTIL_RESUMED : BRIEF;
    // The hold comes before the look at the state, and a timed pause looks for holds in the transaction
    // that admits it. So either this use holds that pause off, or it sees the pause and waits it out.
    if (!use.isPassive) uses.hold(id, signal);
    const start = (record: InstanceRecord, resumed?: Promise<void>) => {
      // A workload that has just woken may have declared itself idle, knowing nothing of this use.
      if (!use.isPassive) uses.noteWork(id);
      return begin(record, resumed);
    };
    for (;;) {
      while (journal.isWriting(id)) await journal.commit(() => {});
      signal.throwIfAborted();
      const record = journal.read.instance(id);
      const { state, ready } = record.instance;
      if (state === InstanceState.PAUSED && wakeReason) {
        const { ended, servesEarly } = this.#resumes.get(id) ?? this.#resume(id, wakeReason);
        if (use.beginsEarly && (await servesEarly) && !signal.aborted && this.#isResuming(id))
          return start(journal.read.instance(id), ended);
        await ended;
      } else if (waitedOut.includes(state)) await nextChange(this.parts.journal, id, signal);
      else if (state !== InstanceState.RUNNING) {
        throw wrongState(record.instance, use.action, ErrorReason.GUEST_UNREACHABLE);
      } else if (use.needsReady && !ready) await this.#untilReady(record, signal);
      else return start(record);
    }
  }

  /** A destroy may have taken over. */
  #isResuming(id: string): boolean {
    return this.parts.journal.read.instance(id).instance.state === InstanceState.RESUMING;
  }

  #resume(id: string, cause: string): Resume {
    let opId = "";
    let serve = () => {};
    const serving = new Promise<true>((resolve) => (serve = () => resolve(true)));
    const ended = this.#runResume(id, (admission) => {
      noteWake(admission, this.parts.capacity, id, cause);
      this.#onServing.delete(opId);
      opId = admission.draft.operation.opId;
      this.#onServing.set(opId, serve);
    }).finally(() => {
      this.#resumes.delete(id);
      this.#onServing.delete(opId);
    });
    const isOver = () => false;
    const resume = { ended, servesEarly: Promise.race([serving, ended.then(isOver, isOver)]) };
    this.#resumes.set(id, resume);
    return resume;
  }

  async #runResume(value: string, onAdmission: Trigger): Promise<void> {
    const { engine, verbs } = this.parts;
    const trigger: Trigger = (admission) => {
      if (admission.tx.read.instance(value).instance.state !== InstanceState.PAUSED)
        throw OVERTAKEN;
      onAdmission(admission);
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
