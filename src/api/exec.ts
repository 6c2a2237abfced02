import { constants } from "node:os";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { noteChunk } from "../core/bulk-heap.js";
import type { Clock } from "../core/clock.js";
import { BaristaError, invalid } from "../core/errors.js";
import { isUlid, newId } from "../core/ids.js";
import { NODE_STOPPING } from "../core/shutdown.js";
import type * as guest from "../gen/barista/guest/v1alpha1/guest_pb.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { ExecFrame, ExecFrameSchema } from "../gen/barista/node/v1alpha1/processes_pb.js";
import { describeLimit, limitOfKill, noteLimit } from "../instances/limit-reports.js";
import type { Sandboxes } from "../instances/sandboxes.js";
import type { Journal } from "../journal/journal.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import { placeholdersOf } from "../network/secret-rules.js";
import type { Uses } from "../sleep/uses.js";
import { guestFailure, type Reach } from "./guest-access.js";
import { fieldsOf } from "./guest-replies.js";

const SIGNAL_TIMEOUT_MS = 10_000;
const CLOSE_TIMEOUT_MS = 30_000;
const MAX_CLIENT_ID_LENGTH = 64;

type GuestFrame = MessageInitShape<typeof guest.ExecFrameSchema>["frame"];
type ClientFrame = MessageInitShape<typeof ExecFrameSchema>["frame"];

export interface ExecNeeds {
  journal: Journal;
  sandboxes: Sandboxes;
  uses: Uses;
  clock: Clock;
}

/**
 * Joins a client to a command in a guest. The node keeps nothing of it, so it may restart at any time.
 *
 * Only the guest's memory knows which commands have been started. A start that is sent again therefore
 * names the incarnation that it first went to, and no other takes it.
 */
export async function* exec(
  { journal, sandboxes, uses, clock }: ExecNeeds,
  reach: Reach,
  frames: AsyncIterable<ExecFrame>,
  clientGone: AbortSignal,
): AsyncGenerator<{ frame: ClientFrame }> {
  const input = frames[Symbol.asyncIterator]();
  const first: ExecFrame | undefined = (await input.next()).value;
  const { instanceId: idOrName, processId, isPlain, opening } = openingOf(first?.frame);
  const record = journal.read.instance(idOrName);
  const instanceId = idOf(record);
  const opened = new AbortController();
  const { letsSleep } = opening.value;
  const inUseUntil = letsSleep ? AbortSignal.any([clientGone, opened.signal]) : clientGone;
  const start = first?.frame.case === "start" ? first.frame.value : undefined;
  const channel = await (opening.case === "start"
    ? reach(instanceId, "run a command in", inUseUntil, {
        waitsOutPause: start?.incarnation !== undefined,
      })
    : reach(instanceId, "attach to a command of", inUseUntil, {
        wakes: opening.value.isUse,
        waitsOutPause: true,
      }));
  // The channel leads to one sandbox, and is closed before the instance can have another.
  const running = journal.read.instance(instanceId);
  const { incarnation } = running;
  if ((start?.incarnation ?? incarnation) !== incarnation) throw startIsUnknown();
  if (start?.confirmStart) {
    yield { frame: { case: "starting", value: incarnation } };
    const reply: ExecFrame | undefined = (await input.next()).value;
    if (reply?.frame.case !== "startConfirmed") {
      throw invalid("The command was not started. Answer `starting` with `start_confirmed`.");
    }
  }
  if (opening.case === "start") {
    // The instance may have been given variables or a secret since its agent was told them.
    const changed = running.envIsChanged && running.bootstrap?.env;
    const env = {
      ...changed,
      ...placeholdersOf(running.instance.spec.network),
      ...opening.value.env,
    };
    Object.assign(opening.value, { env, authority: await sandboxes.authorityFor(running) });
  }
  opened.abort();
  const refusal = new AbortController();
  let onAllSent = () => {};
  const allSent = new Promise<void>((resolve) => {
    onAllSent = resolve;
  });

  async function* toGuest(): AsyncGenerator<{ frame: GuestFrame }> {
    yield { frame: opening };
    for await (const { frame } of { [Symbol.asyncIterator]: () => input }) {
      if (frame.case === "start" || frame.case === "attach") {
        refusal.abort(invalid("An Exec takes only one `start` or `attach` frame."));
      }
      if (frame.case === "stdin" && !letsSleep) uses.noteWork(instanceId);
      if (frame.case === "stdin") noteChunk(frame.value);
      const copy = forGuest(frame);
      if (copy) yield { frame: copy };
    }
    onAllSent();
  }

  // A plain command ends with its client. A pause closes the channel instead, and ends no process.
  // This is a listener because a client that dies with output backed up never resumes the generator.
  const signal = AbortSignal.any([clientGone, refusal.signal]);
  function kill(): void {
    // A node that stops leaves commands running, as one that crashes does.
    if (clientGone.reason === NODE_STOPPING) return;
    const request = { processId, signal: constants.signals.SIGKILL };
    channel.client.signalProcess(request, { timeoutMs: SIGNAL_TIMEOUT_MS }).catch(() => {});
  }
  if (isPlain) signal.addEventListener("abort", kill);
  const call = new AbortController();
  const hangUp = () => call.abort(signal.reason);
  if (signal.aborted) hangUp();
  signal.addEventListener("abort", hangUp);
  try {
    const replies = channel.client.exec(toGuest(), call)[Symbol.asyncIterator]();
    for await (const { frame } of { [Symbol.asyncIterator]: () => replies }) {
      if (frame.case === "exit") signal.removeEventListener("abort", kill);
      const limit = frame.case === "exit" && limitOfKill(frame.value.killedFor);
      // A client that has seen the exit finds it on the instance too.
      if (limit) await noteLimit(journal, instanceId, limit, clock.now());
      if (frame.case === "stdout" || frame.case === "stderr") noteChunk(frame.value);
      const copy = forClient(frame, record);
      if (copy) yield { frame: copy };
      if (frame.case !== "exit") continue;
      if (isPlain) return;
      // The client need not wait for the guest's end of the stream. Its last confirmation is on
      // the channel, ahead of any later call.
      const ended = replies.next();
      if (await Promise.race([allSent, ended])) return;
      signal.removeEventListener("abort", hangUp);
      return hangUpAfter(ended, hangUp);
    }
    if (isPlain) throw new Error("its stream ended without an exit status");
  } catch (error) {
    if (refusal.signal.aborted) throw refusal.signal.reason;
    const { reason, message, code } = guestFailure(channel, error);
    // This status tells a client that attaching again will work.
    const wasCut = !isPlain && channel.closed.aborted;
    throw new BaristaError(reason, message, { code: wasCut ? Code.Aborted : code });
  }
}

/** A guest that never ends a stream must not make the node hold it. */
function hangUpAfter(ended: Promise<unknown>, hangUp: () => void): void {
  const timer = setTimeout(hangUp, CLOSE_TIMEOUT_MS).unref();
  const finish = () => {
    clearTimeout(timer);
    hangUp();
  };
  ended.then(finish, finish);
}

function startIsUnknown(): BaristaError {
  const message =
    "It is unknown whether the command ran: its start was cut, and the instance has been booted afresh or rolled back since. It was not started again. Check what it has done before you repeat it.";
  return new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.DataLoss });
}

export function checkProcessId(text: string): string {
  if (isUlid(text)) return text.toUpperCase();
  throw invalid(`"${text.slice(0, 64)}" is not a command's id. "barista ps INSTANCE" lists them.`);
}

function openingOf(frame: ExecFrame["frame"] | undefined) {
  if (frame?.case !== "start" && frame?.case !== "attach") {
    throw invalid("The first frame of an Exec must be `start` or `attach`.");
  }
  const { instanceId, clientId } = frame.value;
  const isPlain = frame.case === "start" && !frame.value.processId;
  const processId = isPlain ? newId() : checkProcessId(frame.value.processId);
  if (!instanceId || (frame.case === "start" && frame.value.cmd.length === 0)) {
    throw invalid("An Exec needs an instance and a command.");
  }
  if (!isPlain && (!clientId || clientId.length > MAX_CLIENT_ID_LENGTH)) {
    throw invalid(`Give a client_id of 1 to ${MAX_CLIENT_ID_LENGTH} characters, such as a ULID.`);
  }
  const target = { instanceId, processId, isPlain };
  if (frame.case === "attach") {
    return {
      ...target,
      opening: { case: frame.case, value: { ...fieldsOf(frame.value), processId } },
    };
  }
  const termSize = frame.value.termSize && fieldsOf(frame.value.termSize);
  const ours = { termSize, processId, detachable: !isPlain };
  return { ...target, opening: { case: frame.case, value: { ...fieldsOf(frame.value), ...ours } } };
}

// These two drop the frames that their sender has no business sending.

function forGuest(frame: ExecFrame["frame"]): GuestFrame {
  switch (frame.case) {
    case "stdin":
    case "outputTaken":
    case "endInput":
    case "detach":
      return frame;
    case "resize":
      return { case: frame.case, value: fieldsOf(frame.value) };
    default:
      return undefined;
  }
}

function forClient(frame: guest.ExecFrame["frame"], record: InstanceRecord): ClientFrame {
  switch (frame.case) {
    case "stdout":
    case "stderr":
    case "inputTaken":
    case "attached":
      return frame;
    case "exit":
      return { case: frame.case, value: exitOf(frame.value, record) };
    default:
      return undefined;
  }
}

export function exitOf({ code, signal, killedFor }: guest.ExitStatus, record: InstanceRecord) {
  const limit = limitOfKill(killedFor);
  return { code, signal, killReason: limit && describeLimit(record, limit) };
}
