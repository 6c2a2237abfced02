import { expect, test } from "vitest";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { BaristaError } from "./errors.js";

test.each([
  ["ENOSPC", "no space left on device", "Free some space"],
  ["EMLINK", "too many links", "Delete some"],
])("%s is a resource that has run out, with a next step", (code, text, advice) => {
  const error = BaristaError.from(Object.assign(new Error(`${code}: ${text}`), { code }));
  expect(error.reason).toBe(ErrorReason.RESOURCES_EXHAUSTED);
  expect(error.message).toContain(advice);
});
