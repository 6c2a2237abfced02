import { Code, ConnectError } from "@connectrpc/connect";
import { expect, test } from "vitest";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { invalid, notFound } from "./errors.js";
import { fromConnectError, toConnectError } from "./wire-errors.js";

test("a reason goes in the message, the trailer and the details", () => {
  const status = toConnectError(invalid("No digest."));
  expect(status.code).toBe(Code.InvalidArgument);
  expect(status.rawMessage).toBe("ERROR_REASON_INVALID_SPEC: No digest.");
  expect(status.metadata.get("barista-reason")).toBe("ERROR_REASON_INVALID_SPEC");
  expect(status.details).toMatchObject([{ value: { reason: ErrorReason.INVALID_SPEC } }]);
});

test("an error without a reason is a plain status", () => {
  const status = toConnectError(notFound("No such instance."));
  expect([status.code, status.rawMessage]).toEqual([Code.NotFound, "No such instance."]);
  expect(status.metadata.has("barista-reason")).toBe(false);
});

test("a status passes through unchanged", () => {
  const status = new ConnectError("No token.", Code.Unauthenticated);
  expect(toConnectError(status)).toBe(status);
});

test.each([invalid("No digest."), notFound("No such instance.")])(
  "%s comes back whole",
  (error) => {
    const { reason, code, message } = fromConnectError(toConnectError(error));
    expect([reason, code, message]).toEqual([error.reason, error.code, error.message]);
  },
);

test("a status with the trailer and no details keeps its reason", () => {
  const name = "ERROR_REASON_CAPABILITY_MISSING";
  const status = new ConnectError(`${name}: No.`, Code.FailedPrecondition, {
    "barista-reason": name,
  });
  const { reason, message } = fromConnectError(status);
  expect([reason, message]).toEqual([ErrorReason.CAPABILITY_MISSING, "No."]);
});
