import type { DescMessage, MessageInitShape } from "@bufbuild/protobuf";
import { withTimeout } from "../core/deadline.js";
import { BaristaError } from "../core/errors.js";
import { milestone } from "../core/milestones.js";
import { required } from "../core/required.js";
import { hasEnded } from "../core/states.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import type { Operation } from "../gen/barista/node/v1alpha1/node_pb.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { OperationRecord } from "../journal/records.js";
import { WHOLE_NODE } from "../journal/rows.js";
import type { AdmitOptions } from "./admission.js";
import { admit, Busy, NeedsFirst } from "./admission.js";
import type { LaneWork } from "./lanes.js";
import { Lanes } from "./lanes.js";
import { endOf, watchOperation } from "./progress.js";
import { withRemedies } from "./remedy.js";
import type { Run } from "./run.js";
import type { EngineParts } from "./runner.js";
import { Runner } from "./runner.js";
import type { Submission, Verb } from "./verb.js";

/**
 * Accepts operations, and sees each of them to its end. An operation is a list of steps that is stored
 * before any side effect. Each target has one operation at a time.
 */
export class Engine<Target> {
  readonly #lanes = new Lanes();
  /** The composite operations and the chores, which a node that stops does not wait out. */
  readonly #interruptible = new Set<LaneWork>();

  constructor(private readonly parts: EngineParts<Target>) {}

  /** Resolves once the operation is durable. A refusal stores nothing, and leaves the key unused. */
  async submit<Desc extends DescMessage>(
    verb: Verb<Desc, Target>,
    request: MessageInitShape<Desc>,
    submission: Submission = {},
  ): Promise<Operation> {
    const { queueMs = 0, signal, caller } = submission;
    function obstacleIn(caught: unknown): Busy | NeedsFirst {
      if (caught instanceof NeedsFirst || (caught instanceof Busy && queueMs > 0)) return caught;
      throw caught;
    }
    const mustWait = (targetId: string) => queueMs > 0 && this.#lanes.hasQueue(targetId);
    const first = await this.#tryNow(verb, request, { ...submission, mustWait }).catch(obstacleIn);
    if (!(first instanceof Error)) return first;

    const timedOut = new BaristaError(ErrorReason.CONCURRENT_OPERATION, first.message);
    return withTimeout(this.parts.clock, queueMs || Infinity, timedOut, (timeout) => {
      const patience = signal ? AbortSignal.any([signal, timeout]) : timeout;
      return this.#lanes.inQueue(first.targetId, patience, async () => {
        for (;;) {
          const outcome = await this.#tryNow(verb, request, submission).catch(obstacleIn);
          if (!(outcome instanceof Error)) return outcome;
          await this.#clear(outcome, patience, caller).catch(obstacleIn);
        }
      });
    });
  }

  /**
   * Has another operation do a part of a step's work, and gives it once it is DONE. A repeat of the
   * step finds the same one by its name. A cancelled step still waits for one that has begun.
   */
  async delegate<Desc extends DescMessage>(
    run: Run<unknown, Target>,
    name: string,
    verb: Verb<Desc, Target>,
    request: MessageInitShape<Desc>,
  ): Promise<Operation> {
    const { journal } = this.parts;
    const { operation, signal } = run;
    const key = keyOfPart(operation, name);
    let part = this.partOf(run, name);
    if (!part) signal.throwIfAborted();
    part ??= await this.submit(verb, request, {
      key,
      caller: run.stored.caller,
      queueMs: Infinity,
      signal,
    });
    for await (part of watchOperation(journal, part.opId)) {
      if (part.progress) run.showProgress(part.progress);
    }
    run.addPart(part);
    if (part.error) throw BaristaError.of(part.error);
    return part;
  }

  /** The operation to which this one has delegated under the name, if it has. */
  partOf({ operation }: Run<unknown, Target>, name: string): Operation | undefined {
    return this.parts.journal.read.operationWithKey(keyOfPart(operation, name))?.operation;
  }

  /** The operation once it is DONE. The error of one that has failed is thrown. */
  async untilDone({ opId }: Operation): Promise<Operation> {
    const operation = await endOf(this.parts.journal, opId);
    if (operation.error) throw BaristaError.of(operation.error);
    return operation;
  }

  /** Takes up every operation that an earlier node left open. */
  recover(verbs: Verb<DescMessage, Target>[]): void {
    for (const record of this.parts.journal.read.openOperations()) {
      const verb = verbs.find(({ kind }) => kind === record.operation.kind);
      this.#start(required(verb, `the verb ${record.operation.kind}`), record, "interrupted");
    }
  }

  /** Resolves when the work now in progress, on one target or on all, has ended and tidied up. */
  async idle(targetId?: string): Promise<void> {
    const work = targetId ? [this.#lanes.latest(targetId)] : this.#lanes.all();
    await Promise.all(work.map((it) => it?.ended));
  }

  /** Interrupts what can be, and waits for the other operations. */
  stop(): Promise<void> {
    for (const work of this.#interruptible) work.cancel();
    return this.idle();
  }

  isBusy(targetId: string): boolean {
    return !!(this.#lanes.latest(targetId) || this.parts.journal.read.openOperationOn(targetId));
  }

  /**
   * Does a chore on a target, unless it is busy. An operation that comes meanwhile aborts the signal,
   * and waits. If the chore is begun, what the caller read of the target just before is still true.
   */
  async unlessBusy(targetId: string, chore: (signal: AbortSignal) => Promise<void>): Promise<void> {
    if (this.isBusy(targetId)) return;
    const cancelled = new AbortController();
    const doing = chore(cancelled.signal);
    const ended = doing.catch(() => {});
    this.#occupy(targetId, { settled: ended, ended, cancel: () => cancelled.abort() }, true);
    return doing;
  }

  #tryNow<Desc extends DescMessage>(
    verb: Verb<Desc, Target>,
    request: MessageInitShape<Desc>,
    options: AdmitOptions,
  ): Promise<Operation> {
    return withRemedies(() => this.#accept(verb, request, options));
  }

  async #accept<Desc extends DescMessage>(
    verb: Verb<Desc, Target>,
    request: MessageInitShape<Desc>,
    options: AdmitOptions,
  ): Promise<Operation> {
    const { targets } = this.parts;
    const journal = this.parts.journal.within(options.caller ?? WHOLE_NODE);
    // The check takes time, which a transaction cannot. A rehearsal shows which target to check.
    const precheck = journal.rehearse((tx) => {
      const { record, isNew } = admit(tx, verb, request, options);
      const { operation } = record;
      const acts = isNew && !hasEnded(operation) && !verb.isComposite && operation.instanceId;
      return acts ? targets.precheck(tx, operation.instanceId) : undefined;
    });
    await precheck?.();

    milestone(`${verb.kind}: the request arrives and is checked`);
    const { record, isNew } = await journal.commit((tx) => admit(tx, verb, request, options));
    milestone(`${verb.kind}: the journal takes it`);
    if (isNew && !hasEnded(record.operation))
      this.#start(verb, structuredClone(record), "accepted");
    return record.operation;
  }

  /** Waits for the operation that is in the way, or does the one that must come first. */
  async #clear(obstacle: Busy | NeedsFirst, patience: AbortSignal, caller?: Caller): Promise<void> {
    if (obstacle instanceof NeedsFirst) {
      await this.untilDone(await this.#tryNow(obstacle.verb, obstacle.request, { caller }));
    } else if (obstacle.open) {
      await endOf(this.parts.journal, obstacle.open.opId, patience).catch((error) => {
        patience.throwIfAborted();
        throw error;
      });
    }
  }

  #start(
    verb: Verb<DescMessage, Target>,
    record: OperationRecord,
    how: "accepted" | "interrupted",
  ): void {
    const { instanceId, opId } = record.operation;
    const lane = (!record.isComposite && instanceId) || opId;
    const runner = new Runner(this.parts, verb, record, how, this.#lanes.latest(lane));
    this.#occupy(lane, runner, record.isComposite);
  }

  #occupy(lane: string, work: LaneWork, isInterruptible: boolean): void {
    this.#lanes.occupy(lane, work);
    if (!isInterruptible) return;
    this.#interruptible.add(work);
    void work.ended.then(() => this.#interruptible.delete(work));
  }
}

const keyOfPart = ({ opId }: Operation, name: string) => `${name} for ${opId}`;
