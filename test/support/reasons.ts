import { type Code, ConnectError } from "@connectrpc/connect";
import { expect } from "vitest";
import {
  ErrorDetailSchema,
  type ErrorReason,
  ErrorReasonSchema,
} from "../../src/gen/barista/node/v1alpha1/node_pb.js";

export const errorOf = (call: Promise<unknown>) =>
  call.then(() => expect.unreachable("It was accepted."), ConnectError.from);

/** A reason that refuses a call travels in the trailer, the details and the message. */
export async function expectStatus(call: Promise<unknown>, code: Code, reason: ErrorReason) {
  const { name } = ErrorReasonSchema.value[reason];
  const error = await errorOf(call);
  expect([error.code, error.metadata.get("barista-reason")], error.message).toEqual([code, name]);
  const details = error.findDetails(ErrorDetailSchema);
  expect(details).toMatchObject([{ reason, message: expect.stringMatching(/\w/) }]);
  expect(error.rawMessage).toBe(`${name}: ${details[0].message}`);
}
