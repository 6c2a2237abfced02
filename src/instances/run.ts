import { create, type MessageInitShape } from "@bufbuild/protobuf";
import type { GuestClient } from "../channel/guest-channel.js";
import { required } from "../core/required.js";
import {
  type EventSchema,
  EventType,
  OperationStepSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { InstanceRecord, OperationRecord } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";
import type { Runtime, RuntimeSnapshots } from "../runtimes/runtime.js";
import type { Engine } from "./engine.js";
import type { Services } from "./services.js";

type Change = (tx: Transaction) => void;

/** One operation in progress, as its steps see it. */
export class Run<Request = unknown> {
  /** What the current step wants stored. It is dropped if the step fails. */
  changes: Change[] = [];
  /** Events that are stored with the next commit, whatever becomes of the step. */
  events: MessageInitShape<typeof EventSchema>[] = [];
  /** Tidying that need not hold up the result. A sweep makes up for it after a crash. */
  readonly afterwards: (() => Promise<void>)[] = [];

  constructor(
    readonly services: Services,
    /** For a step that needs an operation on another instance. */
    readonly engine: Engine,
    readonly stored: OperationRecord,
    readonly request: Request,
    /** Aborted when a destroy cancels the operation. */
    readonly signal: AbortSignal,
  ) {}

  get operation() {
    return this.stored.operation;
  }

  get notes() {
    return this.stored.notes;
  }

  get instanceId(): string {
    return this.operation.instanceId;
  }

  /** The instance, as of the last commit. */
  get record(): InstanceRecord {
    return this.services.journal.read.instance(this.instanceId);
  }

  get runtime(): Runtime {
    return this.services.sandboxes.runtimeOf(this.record);
  }

  /** For steps that are planned only where the runtime keeps memory. */
  get runtimeSnapshots(): RuntimeSnapshots {
    return required(this.runtime.snapshots, "the runtime's support for snapshots");
  }

  get guest(): GuestClient {
    return this.services.sandboxes.channelTo(this.record).client;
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
    this.events.push({ type, message, instanceId: this.instanceId, opId: this.operation.opId });
  }

  /** Reports a way in which the result falls short, both on the operation and as an event. */
  degrade(message: string): void {
    if (this.operation.degraded.includes(message)) return;
    this.operation.degraded = [this.operation.degraded, message].filter(Boolean).join("; ");
    this.emit(EventType.DEGRADATION, message);
  }

  /** Tells those who watch the operation how a long step is getting on. It is not journaled. */
  readonly showProgress = (progress: string): void => {
    if (!this.signal.aborted)
      this.services.journal.emit("operation", { ...this.operation, progress });
  };
}
