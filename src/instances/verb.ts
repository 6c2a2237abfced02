import type { DescMessage, MessageShape } from "@bufbuild/protobuf";
import type { BaristaError } from "../core/errors.js";
import type { OperationRecord } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";
import type { Run } from "./run.js";
import type { Services } from "./services.js";

/** One part of an operation. The node may die in the middle of it, so it is safe to run twice. */
export interface Step<Request = unknown> {
  name: string;
  /** Whether the step is in the plan that is made at admission. The default is that it is. */
  isPlanned?(request: Request, admission: Admission): boolean;
  run(run: Run<Request>): Promise<void>;
}

/** What a verb has at hand while it decides on a request. */
export interface Admission {
  tx: Transaction;
  services: Services;
  /** The operation that is about to be stored. */
  draft: OperationRecord;
}

/** The definition of one kind of operation. The engine journals it, runs it and recovers it. */
export interface Verb<Desc extends DescMessage = DescMessage> {
  kind: string;
  request: Desc;

  /** Accepts the request, in the transaction that stores the operation, or throws to refuse it. */
  admit(request: MessageShape<Desc>, admission: Admission): void;

  steps: Step<MessageShape<Desc>>[];

  /**
   * The step that settles the outcome. An operation that is interrupted before this step is
   * journaled is undone. Without it in the plan, an interrupted operation always goes on.
   */
  pointOfNoReturn?: string;

  /** Records the result, in the transaction that marks the operation DONE. */
  finish(run: Run<MessageShape<Desc>>, tx: Transaction): void;

  /** Cleans up after a failed step, and records the state that the instance is really in. */
  undo(run: Run<MessageShape<Desc>>, error: BaristaError): Promise<void>;
}

/** Infers the request's type from its schema. */
export function defineVerb<Desc extends DescMessage>(verb: Verb<Desc>): Verb<Desc> {
  return verb;
}
