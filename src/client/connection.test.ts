import { Code, createRouterTransport, type ServiceImpl } from "@connectrpc/connect";
import { expect, test } from "vitest";
import { BaristaError } from "../core/errors.js";
import { toConnectError } from "../core/wire-errors.js";
import {
  ErrorReason,
  InstanceState,
  NodeAgent,
  OperationState,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { Connection, type QueueOptions } from "./connection.js";
import { perform } from "./operations.js";

function inProcess(script: Partial<ServiceImpl<typeof NodeAgent>>, options?: QueueOptions) {
  return new Connection(
    createRouterTransport((to) => to.service(NodeAgent, script)),
    options,
  );
}

test("a refusal arrives as a BaristaError with its reason and state, also in a stream", async () => {
  const refusal = { reason: ErrorReason.GUEST_UNREACHABLE, state: InstanceState.PAUSED };
  const refuse = () =>
    Promise.reject(toConnectError(new BaristaError(refusal.reason, "No.", refusal)));
  const connection = inProcess({
    statPath: refuse,
    async *readFile() {
      yield await refuse();
    },
  });
  const expected = { name: "BaristaError", message: "No.", ...refusal };
  await expect(connection.rpc.statPath({})).rejects.toMatchObject(expected);
  const chunks = connection.stream(undefined, (call) => connection.rpc.readFile({}, call));
  await expect(chunks.next()).rejects.toMatchObject(expected);
  const aborted = connection.rpc.statPath({}, { signal: AbortSignal.abort("Enough.") });
  await expect(aborted).rejects.toMatchObject({ name: "BaristaError", code: Code.Canceled });
});

test.each([
  [{}, {}, { queueTimeoutMs: 300_000, fromAnyState: true }],
  [{ busyTimeoutMs: 0, strictStates: true }, {}, { queueTimeoutMs: 0, fromAnyState: false }],
  [
    { busyTimeoutMs: Infinity },
    { fromAnyState: false },
    { queueTimeoutMs: 2 ** 31 - 1, fromAnyState: false },
  ],
])("with the settings %o, the request %o asks the node for %o", async (options, request, sent) => {
  const requests: unknown[] = [];
  const pauseInstance = (request: unknown) => {
    requests.push(request);
    return { state: OperationState.DONE };
  };
  await perform(inProcess({ pauseInstance }, options), "pauseInstance", request);
  expect(requests).toMatchObject([sent]);
});

test("each part of an operation is reported once, before the operation's failure", async () => {
  const error = { reason: ErrorReason.RESOURCES_EXHAUSTED, message: "The host is full." };
  const connection = inProcess({
    forkInstance: () => ({ state: OperationState.RUNNING }),
    getOperation: ({ opId }) => ({ opId }),
    async *watchOperation() {
      yield { state: OperationState.RUNNING, partIds: ["A"] };
      yield { state: OperationState.FAILED, partIds: ["A", "B", "C"], error };
    },
  });
  const parts: string[] = [];
  const forking = perform(
    connection,
    "forkInstance",
    {},
    { onPart: ({ opId }) => parts.push(opId) },
  );
  await expect(forking).rejects.toMatchObject(error);
  expect(parts).toEqual(["A", "B", "C"]);
});
