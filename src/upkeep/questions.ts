// Answers what a workload asks through its socket. All that comes from the guest is untrusted.
import type { MessageInitShape } from "@bufbuild/protobuf";
import { Code, ConnectError } from "@connectrpc/connect";
import { BaristaError, invalid } from "../core/errors.js";
import { hasEnded } from "../core/states.js";
import type { AnswerSchema, Question } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import type { KeepAwakeRequest } from "../gen/barista/guest/v1alpha1/workload_pb.js";
import { ErrorReason, EventType, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import { setLease, workloadLease } from "../instances/leases.js";
import type { Admission } from "../instances/verb.js";
import { checkpoint } from "../instances/verbs/index.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import { Rate } from "./rate.js";
import { type Context, repeat, TICK_MS } from "./repeat.js";
import { type Stretch, whileRunning } from "./while-running.js";

const QUESTIONS_A_SECOND = 10;
const CHECKPOINTS_A_MINUTE = 12;
const MAX_ID_LENGTH = 64;
const ANSWER_TIMEOUT_MS = 30_000;

type Response = MessageInitShape<typeof AnswerSchema>["response"];

/** These outlast a stretch of running, because every checkpoint ends one. */
interface Rates {
  questions: Rate;
  checkpoints: Rate;
}

export function answerWorkloads(context: Context): void {
  const { journal, clock } = context.services;
  const askers = new Map<string, Rates>();
  journal.on("event", ({ type, instanceId, state }) => {
    if (type === EventType.STATE_CHANGED && state === InstanceState.DESTROYED)
      askers.delete(instanceId);
  });

  function ratesOf(instanceId: string): Rates {
    const rates = askers.get(instanceId) ?? {
      questions: new Rate(clock, QUESTIONS_A_SECOND, 1000),
      checkpoints: new Rate(clock, CHECKPOINTS_A_MINUTE, 60_000),
    };
    askers.set(instanceId, rates);
    return rates;
  }

  whileRunning(context, async (stretch, record) => {
    // A workload that is known to ask may be doing so for the very request that woke it.
    if (!askers.has(idOf(record))) await stretch.settled;
    await repeat(stretch, "questions", TICK_MS, () =>
      answerAll(stretch, record, () => ratesOf(idOf(record))),
    );
  });
}

async function answerAll(stretch: Stretch, record: InstanceRecord, rates: () => Rates) {
  const { sandboxes, clock } = stretch.services;
  const { client } = sandboxes.channelTo(record);
  const left = new AbortController();
  const signal = AbortSignal.any([stretch.signal, left.signal]);
  try {
    for await (const question of client.watchQuestions({}, { signal })) {
      const askedAtMs = clock.now() - Math.max(0, question.ageMs);
      // A question that waited here would seem newer than it is. The next watch gives its true age.
      if (!rates().questions.take()) return 1000 / QUESTIONS_A_SECOND;
      signal.throwIfAborted();
      const response = await respond(stretch, record, question, askedAtMs, rates()).catch(refusal);
      // The next watch brings the question again.
      if (!response) return;
      const { questionId } = question;
      await client.answerQuestion(
        { questionId, response },
        { signal, timeoutMs: ANSWER_TIMEOUT_MS },
      );
    }
  } catch (error) {
    // Memory keeps the agent that it was started with, and an old one takes no questions.
    if (ConnectError.from(error).code !== Code.Unimplemented) throw error;
    return 3600 * TICK_MS;
  } finally {
    left.abort();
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

async function respond(
  stretch: Stretch,
  record: InstanceRecord,
  { questionId, request }: Question,
  askedAtMs: number,
  rates: Rates,
): Promise<Response | undefined> {
  if (questionId.length > MAX_ID_LENGTH) throw invalid("The question's id is too long.");
  switch (request.case) {
    case "declareIdle":
      return { case: request.case, value: { ignored: declareIdle(stretch, record, askedAtMs) } };
    case "keepAwake":
      return { case: request.case, value: await keepAwake(stretch, record, request.value) };
    case "checkpoint":
      return takeCheckpoint(stretch, record, questionId, rates.checkpoints);
    default:
      throw invalid("This node does not know that call. Upgrade Barista.");
  }
}

/** Says why the declaration has no effect, if it has none. */
function declareIdle({ services }: Stretch, record: InstanceRecord, atMs: number): string {
  if (record.instance.spec.idleAction === undefined) {
    return "the instance was created without --idle-action";
  }
  const counts = services.activity.declareIdle(idOf(record), atMs);
  return counts ? "" : "the instance has been used or woken since, or the node has restarted";
}

async function keepAwake(
  { services }: Stretch,
  record: InstanceRecord,
  { lease, seconds }: KeepAwakeRequest,
) {
  if (seconds === undefined) throw invalid(`Give "seconds": how long to stay awake, or 0 to end.`);
  const name = workloadLease(lease);
  if (seconds > 0) services.activity.noteWork(idOf(record));
  const { instance } = await setLease(services, idOf(record), name, seconds);
  return { expiresAt: instance.leases.find((it) => it.name === name)?.expiresAt };
}

/**
 * A checkpoint cuts the channel, so its answer is given when the question comes again. It also comes
 * again from each copy of that snapshot, where it must not lead to another checkpoint.
 */
async function takeCheckpoint(
  { services, engine, signal }: Stretch,
  record: InstanceRecord,
  questionId: string,
  rate: Rate,
): Promise<Response | undefined> {
  const instanceId = idOf(record);
  const key = `question ${questionId} of ${record.instance.lineage?.lineageId ?? instanceId}`;
  const earlier = services.journal.read.operationWithKey(key)?.operation;
  if (earlier?.error) throw new BaristaError(earlier.error.reason, earlier.error.message);
  if (earlier) {
    const { snapshotId } = earlier;
    return hasEnded(earlier) ? { case: "checkpoint", value: { snapshotId } } : undefined;
  }
  if (!rate.take()) {
    const message = `A workload may ask for ${CHECKPOINTS_A_MINUTE} checkpoints a minute. Wait a little.`;
    return { case: "refusal", value: { code: Code.ResourceExhausted, message } };
  }
  const trigger = ({ draft }: Admission) => {
    signal.throwIfAborted();
    draft.notes.trigger = "the workload";
  };
  await engine.submit(checkpoint, { instanceId }, { key, trigger });
  return undefined;
}
