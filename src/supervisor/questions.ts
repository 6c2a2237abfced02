// Answers what a workload asks through its socket. All that comes from the guest is untrusted.

import type { MessageInitShape } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { SECOND_MS } from "../core/background.js";
import type { Clock } from "../core/clock.js";
import { BaristaError, invalid } from "../core/errors.js";
import { hasEnded } from "../core/states.js";
import type { Trigger } from "../engine/verb.js";
import type { AnswerSchema, Question } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import type { KeepAwakeRequest } from "../gen/barista/guest/v1alpha1/workload_pb.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import type { Lifecycle } from "../instances/verbs/index.js";
import type { Journal } from "../journal/journal.js";
import type { InstanceRecord } from "../journal/records.js";
import { idOf } from "../journal/records.js";
import { workloadLease } from "../sleep/leases.js";
import type { Settings } from "../sleep/settings.js";
import type { Uses } from "../sleep/uses.js";
import { Rate } from "./rate.js";
import type { Running } from "./while-running.js";

const QUESTIONS_A_SECOND = 10;
const CHECKPOINTS_A_MINUTE = 12;
const MAX_ID_LENGTH = 64;
const ANSWER_TIMEOUT_MS = 30_000;

type Response = MessageInitShape<typeof AnswerSchema>["response"];

export interface QuestionsNeeds extends Lifecycle {
  journal: Journal;
  sandboxes: Sandboxes;
  uses: Uses;
  settings: Settings;
}

/** Answers what one instance's workload asks of the node. Its rates hold across checkpoints and pauses. */
export class Questions {
  readonly #questions: Rate;
  readonly #checkpoints: Rate;
  #hasAsked = false;

  constructor(
    private readonly needs: QuestionsNeeds,
    clock: Clock,
  ) {
    this.#questions = new Rate(clock, QUESTIONS_A_SECOND, 1000);
    this.#checkpoints = new Rate(clock, CHECKPOINTS_A_MINUTE, 60_000);
  }

  async answerWhile(running: Running): Promise<void> {
    // A workload that is known to ask may be doing so for the very request that woke it.
    if (!this.#hasAsked) await running.settled;
    await running.background.repeat("questions", SECOND_MS, () => this.#answerAll(running));
  }

  async #answerAll(running: Running): Promise<number | undefined> {
    const { client } = this.needs.sandboxes.channelTo(running.record);
    const left = new AbortController();
    const signal = AbortSignal.any([running.background.signal, left.signal]);
    try {
      for await (const question of client.watchQuestions({}, { signal })) {
        this.#hasAsked = true;
        const askedAtMs = running.background.clock.now() - Math.max(0, question.ageMs);
        // A question that waited here would seem newer than it is. The next watch gives its true age.
        if (!this.#questions.take()) return 1000 / QUESTIONS_A_SECOND;
        signal.throwIfAborted();
        const response = await this.#respond(running, question, askedAtMs).catch(refusal);
        // The next watch brings the question again.
        if (!response) return;
        const { questionId } = question;
        await client.answerQuestion(
          { questionId, response },
          { signal, timeoutMs: ANSWER_TIMEOUT_MS },
        );
      }
    } finally {
      left.abort();
    }
  }

  async #respond(
    running: Running,
    { questionId, request }: Question,
    askedAtMs: number,
  ): Promise<Response | undefined> {
    if (questionId.length > MAX_ID_LENGTH) throw invalid("The question's id is too long.");
    switch (request.case) {
      case "declareIdle":
        return {
          case: request.case,
          value: { ignored: this.#declareIdle(running.record, askedAtMs) },
        };
      case "keepAwake":
        return { case: request.case, value: await this.#keepAwake(running.record, request.value) };
      case "checkpoint":
        return this.#checkpoint(running, questionId);
      default:
        throw invalid("This node does not know that call. Upgrade Barista.");
    }
  }

  /** Says why the declaration has no effect, if it has none. */
  #declareIdle(record: InstanceRecord, atMs: number): string {
    if (record.instance.spec.idleAction === undefined)
      return "the instance was created without --idle-action";
    const counts = this.needs.uses.declareIdle(idOf(record), atMs);
    return counts ? "" : "the instance has been used or woken since, or the node has restarted";
  }

  async #keepAwake(record: InstanceRecord, { lease, seconds }: KeepAwakeRequest) {
    if (seconds === undefined)
      throw invalid(`Give "seconds": how long to stay awake, or 0 to end.`);
    const name = workloadLease(lease);
    if (seconds > 0) this.needs.uses.noteWork(idOf(record));
    const { instance } = await this.needs.settings.setLease(idOf(record), name, seconds);
    return { expiresAt: instance.leases.find((it) => it.name === name)?.expiresAt };
  }

  /**
   * A checkpoint ends the watch, so its answer is given when the question comes again. It also comes
   * again from each copy of that snapshot, where it must not lead to another checkpoint.
   */
  async #checkpoint(
    { record, background }: Running,
    questionId: string,
  ): Promise<Response | undefined> {
    const { journal, engine, verbs } = this.needs;
    const instanceId = idOf(record);
    const key = `question ${questionId} of ${record.instance.lineage?.lineageId ?? instanceId}`;
    const earlier = journal.read.operationWithKey(key)?.operation;
    if (earlier?.error) throw BaristaError.of(earlier.error);
    if (earlier) {
      const { snapshotId } = earlier;
      return hasEnded(earlier) ? { case: "checkpoint", value: { snapshotId } } : undefined;
    }
    if (!this.#checkpoints.take()) {
      const message = `A workload may ask for ${CHECKPOINTS_A_MINUTE} checkpoints a minute. Wait a little.`;
      return { case: "refusal", value: { code: Code.ResourceExhausted, message } };
    }
    const trigger: Trigger = ({ draft }) => {
      background.signal.throwIfAborted();
      draft.notes.trigger = "the workload";
    };
    await engine.submit(verbs.checkpoint, { instanceId }, { key, trigger });
    return undefined;
  }
}

function refusal(caught: unknown): Response | undefined {
  const { reason, code, message } = BaristaError.from(caught);
  if (reason === ErrorReason.CONCURRENT_OPERATION) return undefined;
  // Other messages may name the host's paths.
  const isFit = reason === ErrorReason.INVALID_SPEC || reason === ErrorReason.CAPABILITY_MISSING;
  const told = isFit ? message : `The node could not do that (${ErrorReason[reason]}).`;
  return { case: "refusal", value: { code, message: told } };
}
