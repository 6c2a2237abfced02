import type { MessageInitShape } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { ulid } from "ulid";
import { BaristaError } from "../core/errors.js";
import { hasEnded } from "../core/states.js";
import {
  ErrorReason,
  type NodeAgent,
  type Operation,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { CallOptions, Connection } from "./connection.js";

const DEFAULT_BUSY_TIMEOUT_MS = 300_000;
/** A longer delay would overflow the node's timer. */
const MAX_TIMEOUT_MS = 2 ** 31 - 1;

type Methods = (typeof NodeAgent)["method"];
type RequestOf<Name extends keyof Methods> = MessageInitShape<Methods[Name]["input"]>;

/** The names of the calls that submit an operation. */
export type Mutation = {
  [Name in keyof Methods]: "idempotencyKey" extends keyof RequestOf<Name> ? Name : never;
}[keyof Methods];

export interface OperationOptions {
  /** Ends the wait. An operation that the node has accepted goes on. */
  signal?: AbortSignal;
  /** A call repeated with the same key has its effect only once. The default is a new ULID. */
  idempotencyKey?: string;
  /** Called with the operation whenever it changes, the last time when it is DONE or FAILED. */
  onProgress?: (operation: Operation) => void;
}

export interface PerformOptions extends OperationOptions {
  /** Called with each part of the operation once that has ended, such as each of several forks. */
  onPart?: (part: Operation) => void;
}

/**
 * Submits an operation, and gives it once it is DONE. If it FAILED, its error is thrown. The request's
 * `queueTimeoutMs` and `fromAnyState` default to the connection's settings.
 */
export async function perform<Name extends Mutation>(
  connection: Connection,
  name: Name,
  request: RequestOf<Name>,
  options: PerformOptions = {},
): Promise<Operation> {
  const { signal, idempotencyKey = ulid() } = options;
  const { busyTimeoutMs = DEFAULT_BUSY_TIMEOUT_MS, strictStates } = connection.queueing;
  // A request ignores the fields that it does not have.
  const defaults = { queueTimeoutMs: timeoutField(busyTimeoutMs), fromAnyState: !strictStates };
  const submit = connection.rpc[name] as (request: object, call: CallOptions) => Promise<Operation>;
  const accepted = await submit({ ...defaults, ...request, idempotencyKey }, { signal });
  return untilDone(connection, accepted, options);
}

/** Gives an operation that the node has accepted once it is DONE. If it FAILED, its error is thrown. */
export async function untilDone(
  connection: Connection,
  accepted: Operation,
  { signal, onProgress, onPart }: PerformOptions,
): Promise<Operation> {
  let operation = accepted;
  let partsSeen = 0;
  for await (operation of changesOf(connection, operation, signal)) {
    for (const opId of onPart ? operation.partIds.slice(partsSeen) : []) {
      onPart?.(await connection.rpc.getOperation({ opId }, { signal }));
      partsSeen++;
    }
    onProgress?.(operation);
  }
  if (!hasEnded(operation)) throw lostTrackOf(operation);
  if (!operation.error) return operation;
  const { reason, message, state } = operation.error;
  throw new BaristaError(reason, message, { state, cause: operation });
}

/** A timeout as a request can hold it. `Infinity` becomes 24 days. */
export function timeoutField(timeoutMs: number): number {
  return Math.min(Math.max(Math.ceil(timeoutMs) || 0, 0), MAX_TIMEOUT_MS);
}

/** The operation as it is and after each change, also across a restart of the node. */
async function* changesOf(connection: Connection, operation: Operation, signal?: AbortSignal) {
  yield operation;
  if (hasEnded(operation)) return;
  const outage = connection.newOutage(signal);
  const onHeader = () => outage.end();
  for (;;) {
    try {
      return yield* connection.stream(signal, (call) =>
        connection.rpc.watchOperation({ opId: operation.opId }, { ...call, onHeader }),
      );
    } catch (failure) {
      await outage.waitAfter(failure).catch((error) => {
        throw BaristaError.from(error).code === Code.Canceled
          ? error
          : lostTrackOf(operation, error);
      });
    }
  }
}

function lostTrackOf({ kind, opId }: Operation, cause?: unknown): BaristaError {
  return new BaristaError(
    ErrorReason.UNSPECIFIED,
    `The node went away during the ${kind}. When it is back, "barista operation ${opId}" shows the outcome.`,
    { code: Code.Unavailable, cause },
  );
}
