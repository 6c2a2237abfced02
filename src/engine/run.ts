import { create, type MessageInitShape } from "@bufbuild/protobuf";
import type { Clock } from "../core/clock.js";
import type { Operation } from "../gen/barista/node/v1alpha1/node_pb.js";
import {
  type EventSchema,
  EventType,
  OperationStepSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../journal/journal.js";
import type { OperationRecord } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";

type Change = (tx: Transaction) => void;

/** One operation in progress, as its steps see it. */
export class Run<Request, Target> {
  /** What the current step wants stored. It is dropped if the step fails. */
  changes: Change[] = [];
  /** Events that are stored with the next commit, whatever becomes of the step. */
  events: MessageInitShape<typeof EventSchema>[] = [];
  /** Tidying that need not hold up the result. A sweep makes up for it after a crash. */
  readonly afterwards: (() => Promise<void>)[] = [];
  /** How long that waits, so as to leave the processors to those who have waited for the result. */
  quietMs = 0;
  /** Tidying that must be over before the target's next operation begins. */
  readonly beforeNext: (() => Promise<void>)[] = [];

  constructor(
    private readonly journal: Journal,
    readonly clock: Clock,
    readonly stored: OperationRecord,
    readonly request: Request,
    readonly target: Target,
    /** Aborted when another operation takes over. */
    readonly signal: AbortSignal,
  ) {}

  get operation() {
    return this.stored.operation;
  }

  get notes() {
    return this.stored.notes;
  }

  /** Stores a change together with the end of the current step. */
  store(change: Change): void {
    this.changes.push(change);
  }

  /** Puts these steps in the place of all that were to follow the current one. */
  replan(...names: string[]): void {
    const { steps } = this.operation;
    const next = steps.findIndex(({ done }) => !done) + 1;
    steps.splice(next, steps.length, ...names.map((name) => create(OperationStepSchema, { name })));
  }

  emit(type: EventType, message: string): void {
    const { instanceId, opId } = this.operation;
    this.events.push({ type, message, instanceId, opId });
  }

  /** Reports a way in which the result falls short, both on the operation and as an event. */
  degrade(message: string): void {
    if (this.#addShortfall(message)) this.emit(EventType.DEGRADATION, message);
  }

  /** Takes in an operation that has done a part of the work, and has ended. */
  addPart({ opId, degraded, frozeWorkload, frozenMs }: Operation): void {
    const { operation } = this;
    if (!operation.partIds.includes(opId)) operation.partIds.push(opId);
    if (frozeWorkload) Object.assign(operation, { frozeWorkload, frozenMs });
    // A composite's part has made the event already, on the same target.
    if (degraded && this.stored.isComposite) this.#addShortfall(degraded);
    else if (degraded) this.degrade(degraded);
  }

  /** Tells those who watch the operation how a long step is getting on. It is not journaled. */
  readonly showProgress = (progress: string): void => {
    if (!this.signal.aborted) this.journal.emit("operation", { ...this.operation, progress });
  };

  #addShortfall(message: string): boolean {
    if (this.operation.degraded.includes(message)) return false;
    this.operation.degraded = [this.operation.degraded, message].filter(Boolean).join("; ");
    return true;
  }
}
