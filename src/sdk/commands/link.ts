import { setTimeout } from "node:timers/promises";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { ulid } from "ulid";
import type { Connection } from "../../client/connection.js";
import { couldNotDial } from "../../client/outage.js";
import { BaristaError } from "../../core/errors.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { ExecStart, ExecStartSchema } from "../../gen/barista/node/v1alpha1/processes_pb.js";
import { type CommandState, CommandStream, type Frame } from "./stream.js";

const DEFAULT_REATTACH_TIMEOUT_MS = 300_000;
const MAX_RETRY_GAP_MS = 1000;
/** The most that one failed try counts towards the timeout. A longer one was waiting for a resume. */
const LONGEST_FAILED_TRY_MS = 30_000;
/** Input that is this recent when a stream is cut was on its way, and not held up by the command. */
const IN_FLIGHT_MS = 1000;

/** The statuses with which the node refuses a command. Any other means that the connection broke. */
const VERDICTS = [
  Code.InvalidArgument,
  Code.NotFound,
  Code.AlreadyExists,
  Code.PermissionDenied,
  Code.Unauthenticated,
  Code.FailedPrecondition,
  Code.ResourceExhausted,
  Code.Unimplemented,
  Code.DataLoss,
];

export interface CommandTarget {
  instanceId: string;
  processId: string;
  /** For a command that is yet to be started. */
  start?: Exclude<MessageInitShape<typeof ExecStartSchema>, ExecStart>;
  /** For a command that has been started: the offset at which its output should begin. */
  offset?: number;
  reattachTimeoutMs?: number;
  letsSleep?: boolean;
}

/** Keeps a client attached to its command, with one stream after another. */
export class CommandLink {
  stream: CommandStream;
  readonly #clientId = ulid();
  /** Whether the user has asked for something since the last attach. Only that may end a pause. */
  #isUse = true;
  #lastInputMs = -Infinity;
  /** How long the command has been unreachable. */
  #failedForMs = 0;
  /** Whether a start was let through to the guest, and then not answered. */
  #mayHaveStarted = false;

  constructor(
    private readonly connection: Connection,
    private readonly target: CommandTarget,
    private readonly state: CommandState,
  ) {
    this.stream = new CommandStream(state);
  }

  /** Call this when the user has added input, or ended it. */
  onInput(): void {
    this.#lastInputMs = performance.now();
    if (!this.stream.isAttached && !this.#isUse) {
      this.#isUse = true;
      this.stream.withdraw();
    }
    this.stream.wake();
  }

  /** Resolves once the command has ended or the client has left. */
  async run(signal: AbortSignal): Promise<void> {
    try {
      await this.#keepAttached(signal);
    } catch (caught) {
      const error = BaristaError.from(caught);
      const isInDoubt = this.#mayHaveStarted && this.state.outputOffset === undefined;
      // With that status the node has said so itself.
      if (!isInDoubt || signal.aborted || error.code === Code.DataLoss) throw caught;
      const { reason, message, code, cause } = error;
      const warning = "It is unknown whether the command ran, because its start was cut.";
      throw new BaristaError(reason, `${warning} ${message}`, { code, cause });
    }
  }

  async #keepAttached(signal: AbortSignal): Promise<void> {
    const { connection, state, target } = this;
    let start = target.start;
    let hasDialled = false;
    for (let tries = 0; ; tries++) {
      const error = await this.#try(start, signal);
      if (state.exit || state.isLeaving) return;
      if (signal.aborted) throw error;
      if (this.stream.wasWithdrawn) continue;

      // A start that was cut may or may not have reached the guest, and an attach finds out which.
      // The attach also finds nothing after a boot or a rollback. The node then refuses the start.
      this.#mayHaveStarted ||= state.incarnation !== undefined && !VERDICTS.includes(error.code);
      const isUnconfirmed = state.outputOffset === undefined;
      const wasNotStarted = isUnconfirmed && !start && target.start && error.code === Code.NotFound;
      const isRestart = connection.hasNodeAnswered && couldNotDial(error);
      const isFirstFailure = isUnconfirmed && tries === 0 && !wasCut(error) && !isRestart;
      // Input for an instance that there is no room to wake waits, as for any other that is paused.
      const wasNotWoken = !isUnconfirmed && error.reason === ErrorReason.RESOURCES_EXHAUSTED;
      if (wasNotWoken) this.#isUse = false;
      const isVerdict = VERDICTS.includes(error.code) && !wasNotStarted && !wasNotWoken;
      if (isFirstFailure || isVerdict) throw error;
      start = wasNotStarted ? target.start : undefined;

      // Until a node has been dialled, this is a call like any other.
      hasDialled ||= !couldNotDial(error);
      if (!hasDialled && this.#failedForMs >= connection.retryTimeoutMs) throw error;
      if (this.#failedForMs > (target.reattachTimeoutMs ?? DEFAULT_REATTACH_TIMEOUT_MS))
        throw this.#lost(error);
      const gapMs = Math.min(1 + this.#failedForMs / 4, MAX_RETRY_GAP_MS);
      this.#failedForMs += gapMs;
      await setTimeout(gapMs, undefined, { signal }).catch(() => {});
    }
  }

  /** Runs one stream to its end, and returns why it ended. */
  async #try(start: CommandTarget["start"], signal: AbortSignal): Promise<BaristaError> {
    const { connection, state } = this;
    const begunMs = performance.now();
    const stream = new CommandStream(state);
    this.stream = stream;
    const error = await stream.run(connection, this.#opening(start), signal).then(
      () => endedEarly(),
      (caught) => BaristaError.from(caught),
    );
    const endedMs = performance.now();
    const lastedMs = Math.min(endedMs - begunMs, LONGEST_FAILED_TRY_MS);
    const hasWaited = stream.wasWithdrawn || (lastedMs === LONGEST_FAILED_TRY_MS && wasCut(error));
    this.#failedForMs = stream.isAttached || hasWaited ? 0 : this.#failedForMs + lastedMs;
    if (stream.isAttached) {
      this.#isUse = endedMs - this.#lastInputMs < IN_FLIGHT_MS && !state.input.isAllTaken;
      stream.isAttached = false;
    }
    return error;
  }

  #opening(start: CommandTarget["start"]): Frame {
    const { instanceId, processId, offset, letsSleep } = this.target;
    const common = { instanceId, processId, clientId: this.#clientId, letsSleep };
    if (start) {
      const { incarnation } = this.state;
      const confirmStart = incarnation === undefined;
      return { case: "start", value: { ...start, ...common, incarnation, confirmStart } };
    }
    const from = this.state.outputOffset ?? (this.target.start ? 0 : offset);
    const outputOffset = from === undefined ? undefined : BigInt(from);
    return { case: "attach", value: { ...common, outputOffset, isUse: this.#isUse } };
  }

  #lost({ reason, message, code }: BaristaError): BaristaError {
    const { instanceId, processId } = this.target;
    const advice = `The command may still be running: "barista attach ${instanceId} ${processId}" reattaches to it.`;
    return new BaristaError(reason, `${message} ${advice}`, { code });
  }
}

/** Whether a stream broke on its way, as opposed to finding no node or no guest. */
function wasCut(error: BaristaError): boolean {
  return (
    error.code === Code.Aborted ||
    (error.reason === ErrorReason.UNSPECIFIED && !couldNotDial(error))
  );
}

function endedEarly(): BaristaError {
  const message = "The command's stream ended without an exit status.";
  return new BaristaError(ErrorReason.UNSPECIFIED, message, { code: Code.Unavailable });
}
