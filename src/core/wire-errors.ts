import { ConnectError } from "@connectrpc/connect";
import {
  ErrorDetailSchema,
  ErrorReason,
  ErrorReasonSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { BaristaError } from "./errors.js";

export const REASON_TRAILER = "barista-reason";

/** The contract gives these statuses no trailer, so their reason is in the details alone. */
const DETAILS_ONLY = [ErrorReason.INSTANCE_NOT_FOUND, ErrorReason.SNAPSHOT_NOT_FOUND];

/** The status that carries an error. Its reason goes in the message, a trailer and the details. */
export function toConnectError(caught: unknown): ConnectError {
  if (caught instanceof ConnectError) return caught;
  const error = BaristaError.from(caught);
  const { reason, message, code, state } = error;
  if (reason === ErrorReason.UNSPECIFIED) return new ConnectError(message, code, {}, [], error);
  const { name } = ErrorReasonSchema.value[reason];
  const detail = { desc: ErrorDetailSchema, value: { reason, message, state } };
  if (DETAILS_ONLY.includes(reason)) return new ConnectError(message, code, {}, [detail], error);
  return new ConnectError(`${name}: ${message}`, code, { [REASON_TRAILER]: name }, [detail], error);
}

/** The error that a status carries. Other implementations send the trailer without the details. */
export function fromConnectError(caught: unknown): BaristaError {
  if (!(caught instanceof ConnectError)) return BaristaError.from(caught);
  const [detail] = caught.findDetails(ErrorDetailSchema);
  const trailer = caught.metadata.get(REASON_TRAILER);
  const named = ErrorReasonSchema.values.find(({ name }) => name === trailer);
  const reason = detail?.reason ?? named?.number ?? ErrorReason.UNSPECIFIED;
  const message = detail?.message ?? caught.rawMessage.replace(/^ERROR_REASON_\w+: /, "");
  return new BaristaError(reason, message, {
    code: caught.code,
    cause: caught,
    state: detail?.state,
  });
}

/** Whether a node has answered with this, as opposed to the connection having failed. */
export function isFromNode(failure: unknown): boolean {
  return failure instanceof ConnectError && failure.metadata.has("grpc-status");
}
