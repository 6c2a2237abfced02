import type { DescMessage, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import type { BaristaError } from "../core/errors.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import type { OperationRecord } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";
import type { Run } from "./run.js";

/** One part of an operation. The node may die in the middle of it, so it is safe to run twice. */
export interface Step<Request, Target> {
  name: string;
  /** Whether the step is in the plan that is made at admission. The default is that it is. */
  isPlanned?(request: Request, admission: Admission): boolean;
  run(run: Run<Request, Target>): Promise<void>;
}

/** The definition of one kind of operation. The engine journals it, runs it and recovers it. */
export interface Verb<Desc extends DescMessage, Target> {
  kind: string;
  request: Desc;

  /**
   * Its steps only submit other operations and wait. It claims no target, and a node that stops
   * leaves the rest of it to the next.
   */
  isComposite?: boolean;

  /**
   * Accepts the request, in the transaction that stores the operation, or throws to refuse it. It may
   * run more than once, so it changes nothing but the transaction, the draft and the request. The
   * steps get the request as it leaves it, with names resolved, for example.
   */
  admit?(request: MessageShape<Desc>, admission: Admission): void;

  steps: Step<MessageShape<Desc>, Target>[];

  /**
   * The step that settles the outcome. An operation that is interrupted before this step is
   * journaled is undone. Without it in the plan, an interrupted operation always goes on.
   */
  pointOfNoReturn?: string;

  /**
   * Records the result, in the transaction that marks the operation DONE.
   * What it changes in `run.operation` is not stored, so that is for a step to do.
   */
  finish?(run: Run<MessageShape<Desc>, Target>, tx: Transaction): void;

  /** Cleans up after a failed step, and records the state that the target is really in. */
  undo?(run: Run<MessageShape<Desc>, Target>, error: BaristaError): Promise<void>;
}

/** What a verb has at hand while it decides on a request. */
export interface Admission {
  tx: Transaction;
  /** The operation that is about to be stored. */
  draft: OperationRecord;
  /** Makes the target the operation's alone. If another has it, the request waits or is refused. */
  claim(targetId: string, displayName: string): void;
  /** Likewise, but fails the operation that has the target, with this message. */
  takeOver(targetId: string, message: string): OperationRecord | undefined;
  /** There is nothing to do. The operation is stored as DONE, with no steps. */
  skip(): void;
  /** Has another operation done on the claimed target, after which this request is considered anew. */
  runFirst<Desc extends DescMessage>(
    verb: Verb<Desc, never>,
    request: MessageInitShape<Desc>,
  ): never;
  /** Throws what the verb would refuse this request with now. It stores nothing. */
  check<Desc extends DescMessage>(verb: Verb<Desc, never>, request: MessageInitShape<Desc>): void;
}

/** Runs first in the admitting transaction, to note why the node itself acts, or to throw. */
export type Trigger = (admission: Admission) => void;

export interface Submission {
  /** The client's idempotency key. The node's own operations need none. */
  key?: string;
  /** The admission sees only what this caller does. Unset if the node acts by itself. */
  caller?: Caller;
  trigger?: Trigger;
  /** How long to wait behind other operations on the target. The default is to refuse at once. */
  queueMs?: number;
  /** Ends that wait. */
  signal?: AbortSignal;
}

/** What the engine needs to know of the things that operations act on. */
export interface Targets<Target> {
  /** What steps see as `run.target`. */
  open(targetId: string): Target;
  /** Gives a check that the target can be acted on now. If that fails, the request is refused. */
  precheck(tx: Transaction, targetId: string): () => Promise<unknown>;
  /**
   * Comes before an operation's steps, and again after a restart. If it fails, so does the current step,
   * and `notes.isUntouched` tells the undo whether any step has begun.
   */
  begin?(run: Run<unknown, Target>): Promise<void>;
  /** Records that an operation has failed, and could not be undone. */
  abandon(tx: Transaction, operation: OperationRecord): void;
}
