import { setTimeout } from "node:timers/promises";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { ulid } from "ulid";
import { BaristaError } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { ExecStart, ExecStartSchema } from "../gen/barista/node/v1alpha1/processes_pb.js";
import { type CommandState, CommandStream, type Frame } from "./command-stream.js";
import { type Connection, couldNotDial } from "./connection.js";

const DEFAULT_PATIENCE_MS = 300_000;
const MAX_RETRY_GAP_MS = 1000;
/** A try that lasts longer was waiting for a resume, which is no reason to give up. */
const LONGEST_FAILED_TRY_MS = 30_000;

/** The statuses that are the node's verdict. Any other means that the way to the command broke. */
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
  /** For one that has been: where its output is wanted from. */
  offset?: number;
  patienceMs?: number;
}

/** Keeps a client attached to its command, with one stream after another. */
export class CommandLink {
  stream: CommandStream;
  readonly #clientId = ulid();

  constructor(
    private readonly connection: Connection,
    private readonly target: CommandTarget,
    private readonly state: CommandState,
  ) {
    this.stream = new CommandStream(state);
  }

  /** Resolves once the command has ended or the client has left. */
  async run(signal: AbortSignal): Promise<void> {
    const { state, target } = this;
    let start = target.start;
    let failedForMs = 0;
    for (let tries = 0; ; tries++) {
      const begunMs = performance.now();
      const error = await this.stream.run(this.connection, this.#opening(start), signal).then(
        () => endedEarly(),
        (caught) => this.connection.explain(caught),
      );
      if (state.exit || state.isLeaving) return;
      if (signal.aborted) throw error;

      // A start that was cut may or may not have reached the guest, and an attach finds out which.
      const isUnconfirmed = state.outputOffset === undefined;
      const wasNotStarted = isUnconfirmed && !start && target.start && error.code === Code.NotFound;
      const isFirstFailure = isUnconfirmed && tries === 0 && !wasCut(error);
      if (isFirstFailure || (VERDICTS.includes(error.code) && !wasNotStarted)) throw error;
      start = wasNotStarted ? target.start : undefined;

      if (this.stream.isAttached) failedForMs = 0;
      else failedForMs += Math.min(performance.now() - begunMs, LONGEST_FAILED_TRY_MS);
      if (failedForMs > (target.patienceMs ?? DEFAULT_PATIENCE_MS)) throw this.#lost(error);
      this.stream = new CommandStream(state);
      const gapMs = Math.min(1 + failedForMs / 4, MAX_RETRY_GAP_MS);
      failedForMs += gapMs;
      await setTimeout(gapMs);
    }
  }

  #opening(start: CommandTarget["start"]): Frame {
    const { instanceId, processId, offset } = this.target;
    const names = { instanceId, processId, clientId: this.#clientId };
    if (start) return { case: "start", value: { ...start, ...names } };
    const from = this.state.outputOffset ?? (this.target.start ? 0 : offset);
    const outputOffset = from === undefined ? undefined : BigInt(from);
    return { case: "attach", value: { ...names, outputOffset } };
  }

  #lost({ reason, message, code }: BaristaError): BaristaError {
    const { instanceId, processId } = this.target;
    const advice = `The command may still be running: "barista attach ${instanceId} ${processId}" goes on with it.`;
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
