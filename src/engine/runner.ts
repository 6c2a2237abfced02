import type { DescMessage } from "@bufbuild/protobuf";
import { create, fromBinary, type Message } from "@bufbuild/protobuf";
import type { Logger } from "pino";
import type { Clock } from "../core/clock.js";
import { BaristaError } from "../core/errors.js";
import { milestone } from "../core/milestones.js";
import { required } from "../core/required.js";
import { hasEnded } from "../core/states.js";
import { ErrorDetailSchema, ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Journal } from "../journal/journal.js";
import type { OperationRecord } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";
import type { LaneWork } from "./lanes.js";
import { beginStep, endOperation } from "./progress.js";
import { Run } from "./run.js";
import type { Targets, Verb } from "./verb.js";

const JOURNAL_RETRY_MS = 1000;

export interface EngineParts<Target> {
  journal: Journal;
  clock: Clock;
  log: Logger;
  targets: Targets<Target>;
}

/** Takes one operation from its last durable step to DONE or FAILED. */
export class Runner<Target> implements LaneWork {
  readonly settled: Promise<void>;
  readonly ended: Promise<void>;
  readonly #cancelled = new AbortController();
  readonly #run: Run<Message, Target>;

  constructor(
    private readonly parts: EngineParts<Target>,
    private readonly verb: Verb<DescMessage, Target>,
    record: OperationRecord,
    how: "accepted" | "interrupted",
    /** What had the target before. If that is an open operation, this one has taken over from it. */
    previous: LaneWork | undefined,
  ) {
    const request = fromBinary(verb.request, record.request);
    const target = parts.targets.open(record.operation.instanceId);
    this.#run = new Run(
      parts.journal,
      parts.clock,
      record,
      request,
      target,
      this.#cancelled.signal,
    );
    previous?.cancel();
    this.settled = Promise.resolve(previous?.settled).then(async () => {
      await this.#drive(how);
      for (const tidy of this.#run.beforeNext) await this.#attempt(tidy);
    });
    this.ended = this.settled.then(async () => {
      if (this.#run.quietMs > 0) await parts.clock.sleep(this.#run.quietMs);
      await Promise.all([
        previous?.ended,
        ...this.#run.afterwards.map((tidy) => this.#attempt(tidy)),
      ]);
    });
  }

  cancel(): void {
    this.#cancelled.abort(new Error("The operation was cancelled."));
  }

  async #drive(how: "accepted" | "interrupted"): Promise<void> {
    const { failure, operation } = this.#run.stored;
    try {
      if (failure) throw BaristaError.of(failure);
      if (how === "interrupted" && this.#isBeforePointOfNoReturn())
        throw interrupted(operation.kind);
      await this.parts.targets.begin?.(this.#run).catch((error) => {
        // Before a restart, a step may have begun.
        this.#run.notes.isUntouched = how === "accepted";
        throw error;
      });
      while (!hasEnded(this.#run.operation)) {
        this.#run.signal.throwIfAborted();
        await this.#runStep(this.#run.operation.currentStep);
      }
    } catch (error) {
      if (!this.#run.signal.aborted) await this.#fail(BaristaError.from(error));
    }
  }

  async #runStep(name: string): Promise<void> {
    const run = this.#run;
    const step = this.verb.steps.find((defined) => defined.name === name);
    const started = performance.now();
    await required(step, `the step ${name} of ${this.verb.kind}`).run(run);
    const durationMs = performance.now() - started;
    milestone(`${name}: the rest of the step`);

    await this.#commit(this.#isBeforePointOfNoReturn() ? "once" : "until stored", (tx, record) => {
      const { steps } = record.operation;
      Object.assign(
        required(
          steps.find(({ done }) => !done),
          "a step",
        ),
        { done: true, durationMs },
      );
      if (steps.some(({ done }) => !done)) return beginStep(tx, record);
      this.verb.finish?.(run, tx);
      endOperation(tx, record);
    });
    milestone(`${name}: the journal takes it`);
  }

  async #fail(error: BaristaError): Promise<void> {
    const run = this.#run;
    const { opId, kind, instanceId } = run.operation;
    this.parts.log.warn({ opId, kind, instanceId, error: error.message }, "operation failed");
    run.changes = [];
    if (run.notes.trigger)
      run.degrade(`the ${kind} for ${run.notes.trigger} failed: ${error.message}`);
    run.stored.failure = create(ErrorDetailSchema, {
      reason: error.reason,
      message: error.message,
      state: error.state,
    });
    // A workload must not stay frozen because the journal is full, so the undoing does not wait.
    await this.#attempt(() => this.#commit("once", () => {}));

    await this.verb.undo?.(run, error).catch((caught) => {
      run.degrade(`cleaning up failed too: ${BaristaError.from(caught).message}`);
      run.changes = instanceId ? [(tx) => this.parts.targets.abandon(tx, run.stored)] : [];
    });
    await this.#commit("until stored", endOperation);
  }

  /** Stores the operation with all that its step collected. A cancelled one stores nothing more. */
  async #commit(
    effort: "once" | "until stored",
    advance: (tx: Transaction, record: OperationRecord) => void,
  ): Promise<void> {
    const run = this.#run;
    const { journal, clock, log } = this.parts;
    const change = (tx: Transaction) => {
      if (hasEnded(tx.read.operation(run.operation.opId).operation)) return undefined;
      // The run's own record changes only if the commit succeeds.
      const record = structuredClone(run.stored);
      for (const event of run.events) tx.emit(event);
      for (const stored of run.changes) stored(tx);
      advance(tx, record);
      tx.putOperation(record);
      return record;
    };
    for (;;) {
      try {
        const record = await journal.commit(change);
        if (record) Object.assign(run.stored, structuredClone(record));
        else this.cancel();
        run.events = [];
        run.changes = [];
        return;
      } catch (error) {
        if (effort === "once" || !(error instanceof BaristaError)) throw error;
        log.error({ opId: run.operation.opId, error: error.message }, "waiting for the journal");
        await clock.sleep(JOURNAL_RETRY_MS);
      }
    }
  }

  #isBeforePointOfNoReturn(): boolean {
    const { pointOfNoReturn } = this.verb;
    return this.#run.operation.steps.some(({ name, done }) => name === pointOfNoReturn && !done);
  }

  async #attempt(work: () => Promise<void>): Promise<void> {
    await work().catch((err) => this.parts.log.warn({ opId: this.#run.operation.opId, err }));
  }
}

function interrupted(kind: string): BaristaError {
  return new BaristaError(
    ErrorReason.UNSPECIFIED,
    `The node restarted during the ${kind}, so it was undone. Try again.`,
  );
}
