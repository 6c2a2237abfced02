import type { DescMethod } from "@bufbuild/protobuf";
import type { Interceptor } from "@connectrpc/connect";
import { isFromNode } from "../core/wire-errors.js";
import { NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Connection } from "./connection.js";
import { couldNotDial } from "./outage.js";

/** The unary calls that have no idempotency key, and are harmless to repeat. */
const REPEATABLE =
  /^(Get|List|Stat|WaitUntilReady$|UpdateInstance$|SetWake$|SetSecret$|SetQuota$|KeepAwake$|BackUpInstance$|RecoverInstance$)/;

const { exec, forward, uploadFiles, uploadCapsule } = NodeAgent.method;
const NOT_RETRIED: DescMethod[] = [exec, forward, uploadFiles, uploadCapsule];

/** Sends a call again while its node is unreachable, unless it could then have its effect twice. */
export function retries(connectionOf: () => Connection): Interceptor {
  return (next) => async (request) => {
    const { method, signal } = request;
    const connection = connectionOf();
    const outage = connection.newOutage(signal);
    for (let isRetry = false; ; isRetry = true) {
      try {
        const response = await next(request);
        connection.hasNodeAnswered = true;
        return response;
      } catch (failure) {
        connection.hasNodeAnswered ||= isFromNode(failure);
        const mayHaveActed = !couldNotDial(failure);
        const isWorthIt = connection.hasNodeAnswered || isRetry || (mayHaveActed && hasKey(method));
        const isSafe = !mayHaveActed || hasKey(method) || isRepeatable(method);
        // A command attaches again by itself, with its own timeout, and no stream can be sent twice.
        if (!isWorthIt || !isSafe || NOT_RETRIED.includes(method)) throw failure;
        await outage.waitAfter(failure);
      }
    }
  };
}

function hasKey({ input }: DescMethod): boolean {
  return "idempotencyKey" in input.field;
}

function isRepeatable({ methodKind, name }: DescMethod): boolean {
  return methodKind === "unary" && REPEATABLE.test(name);
}
