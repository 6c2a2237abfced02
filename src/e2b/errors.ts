import { Code } from "@connectrpc/connect";
import { BaristaError } from "../core/errors.js";
import { fromConnectError } from "../core/wire-errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";

export function refusal(code: Code, message: string): BaristaError {
  return new BaristaError(ErrorReason.UNSPECIFIED, message, { code });
}

export function notServed(what: string, advice: string): BaristaError {
  return refusal(Code.Unimplemented, `Barista does not serve ${what}. ${advice}`);
}

/** For `catch`: gives `undefined` for a failure with this code, and throws any other. */
export function ignoring(code: Code) {
  return (caught: unknown): undefined => {
    if (fromConnectError(caught).code !== code) throw caught;
  };
}
