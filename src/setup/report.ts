import { BaristaError } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";

/** Prints a line of progress for the user. */
export type Say = (line: string) => void;

/** The host lacks something. The message says what to do about it. */
export function hostError(message: string, cause?: unknown): BaristaError {
  return new BaristaError(ErrorReason.SUBSTRATE_UNAVAILABLE, message, { cause });
}
