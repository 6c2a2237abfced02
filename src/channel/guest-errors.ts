import { ConnectError } from "@connectrpc/connect";
import { BaristaError } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";

const MAX_QUOTED_LENGTH = 1000;

/** Makes a guest's text safe to show: it is cut short, and loses its control characters. */
export function quoteGuest(text: string): string {
  return text
    .trim()
    .slice(-MAX_QUOTED_LENGTH)
    .replace(/\p{Cc}+/gu, " ");
}

/** The error for a call to the guest that got no proper answer. */
export function guestUnreachable(caught: unknown): BaristaError {
  const error = ConnectError.from(caught);
  if (error.cause instanceof BaristaError) return error.cause;
  const message = `The guest agent did not answer (${quoteGuest(error.rawMessage)}).`;
  return new BaristaError(ErrorReason.GUEST_UNREACHABLE, message, { cause: caught });
}
