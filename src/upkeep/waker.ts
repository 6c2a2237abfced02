import { on } from "node:events";
import { withDeadline } from "../core/deadline.js";
import { BaristaError } from "../core/errors.js";
import { displayName, hasEnded, wrongState } from "../core/states.js";
import {
  ErrorReason,
  type Event,
  EventType,
  InstanceState,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Engine } from "../instances/engine.js";
import type { Services } from "../instances/services.js";
import type { Admission } from "../instances/verb.js";
import { resume } from "../instances/verbs/index.js";
import { type InstanceRecord, idOf } from "../journal/records.js";

const READY_TIMEOUT_MS = 60_000;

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
  wakesAs?: string;
  /** Waits until somebody else resumes a paused instance. The default is to refuse. */
  waitsOutPause?: boolean;
  needsReady?: boolean;
  /** Aborts when the use is over. Until then the instance is not idle. */
  signal: AbortSignal;
}

/** Has uses wait until their instance runs, and resumes it once however many they are. */
export class Waker {
  readonly #resumes = new Map<string, Promise<void>>();

  constructor(
    private readonly services: Services,
    private readonly engine: Engine,
  ) {}

  /** Calls `begin` at a moment when the instance runs, and no operation has been admitted to end that. */
  async whenRunning<T>(id: string, use: Use, begin: (record: InstanceRecord) => T): Promise<T> {
    const { journal, activity } = this.services;
    const { signal, wakesAs } = use;
    const waitedOut = wakesAs || use.waitsOutPause ? UNTIL_RESUMED : BRIEF;
    activity.hold(id, signal);
    for (;;) {
      while (journal.isWriting(id)) await journal.commit(() => {});
      signal.throwIfAborted();
      const record = journal.read.instance(id);
      const { state, ready } = record.instance;
      if (state === InstanceState.PAUSED && wakesAs) await this.#resumeOnce(id, wakesAs);
      else if (waitedOut.includes(state)) await this.#nextChange(id, signal);
      else if (state !== InstanceState.RUNNING) {
        throw wrongState(record.instance, use.action, ErrorReason.GUEST_UNREACHABLE);
      } else if (use.needsReady && !ready) await this.#untilReady(record, signal);
      else {
        // A workload that has just woken may have declared itself idle, knowing nothing of this use.
        activity.noteWork(id);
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
    const { journal } = this.services;
    const overtaken = new Error("It is no longer paused.");
    function trigger(admission: Admission): void {
      if (admission.tx.read.instance(value).instance.state !== InstanceState.PAUSED)
        throw overtaken;
      noteWake(admission, value, cause);
    }
    let opId: string;
    try {
      const target = { case: "instanceId", value } as const;
      ({ opId } = await this.engine.submit(resume, { target }, { trigger }));
    } catch (caught) {
      if (caught === overtaken) return;
      if (BaristaError.from(caught).reason !== ErrorReason.CONCURRENT_OPERATION) throw caught;
      // An operation can be read in the journal a moment before it is begun.
      await journal.commit(() => {});
      return this.engine.idle(value);
    }
    // The engine is idle only once it has tidied up, and nobody need wait for that.
    const hasBeenEnded = () => hasEnded(journal.read.operation(opId).operation);
    if (!hasBeenEnded()) await this.#next((event) => event.opId === opId && hasBeenEnded());
    const { error } = journal.read.operation(opId).operation;
    if (error) throw new BaristaError(error.reason, `The resume failed: ${error.message}`);
  }

  async #untilReady(record: InstanceRecord, signal: AbortSignal): Promise<void> {
    await withDeadline(READY_TIMEOUT_MS, signal, (patience) =>
      this.#nextChange(idOf(record), patience),
    ).catch(() => {
      const message = `The ready command of ${displayName(record.instance)} has not passed in ${READY_TIMEOUT_MS / 1000} s. "barista logs" shows the workload's output.`;
      throw new BaristaError(ErrorReason.GUEST_UNREACHABLE, message);
    });
  }

  #nextChange(id: string, signal: AbortSignal): Promise<void> {
    const changes = [EventType.STATE_CHANGED, EventType.READY_CHANGED];
    return this.#next(
      ({ instanceId, type }) => instanceId === id && changes.includes(type),
      signal,
    );
  }

  async #next(isWanted: (event: Event) => boolean, signal?: AbortSignal): Promise<void> {
    const events = on(this.services.journal, "event", { signal }) as AsyncIterable<[Event]>;
    for await (const [event] of events) if (isWanted(event)) return;
  }
}

/** The trigger of an operation with which the node itself wakes an instance. */
export function noteWake({ tx, draft, services }: Admission, instanceId: string, cause: string) {
  if (services.capacity.isDrained) {
    // The host may be about to go down, and would take the memory with it.
    const message = `The node has been drained, so it wakes nothing until it restarts or a client resumes an instance.`;
    throw new BaristaError(ErrorReason.RESOURCES_EXHAUSTED, message);
  }
  draft.notes.trigger = cause;
  tx.emit({ type: EventType.WAKE_FIRED, instanceId, opId: draft.operation.opId, message: cause });
}
