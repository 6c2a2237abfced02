// JSON.stringify throws on a bigint, and most of the API's messages have one.
import { type DescMessage, type Message, toJson } from "@bufbuild/protobuf";
import { reflect } from "@bufbuild/protobuf/reflect";
import type { Interceptor } from "@connectrpc/connect";
import { InstanceSchema, NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";

const { exec, readFile, readLogs } = NodeAgent.method;
/** The caller gets only the bytes of these calls' replies. */
const BYTE_STREAMS: unknown[] = [exec, readFile, readLogs];

/** Gives every reply a `toJSON`. */
export const jsonReplies: Interceptor = (next) => async (request) => {
  const response = await next(request);
  const { output } = request.method;
  if (!response.stream) return { ...response, message: withJson(output, response.message) };
  if (BYTE_STREAMS.includes(request.method)) return response;
  async function* each(replies: AsyncIterable<Message>) {
    for await (const reply of replies) yield withJson(output, reply);
  }
  return { ...response, message: each(response.message) };
};

/** Gives a message, and each message in it, a hidden `toJSON` that returns protobuf's JSON. */
export function withJson<T extends Message>(schema: DescMessage, message: T): T {
  const reflected = reflect(schema, message);
  for (const field of schema.fields) {
    if (field.fieldKind === "message" && reflected.isSet(field)) {
      withJson(field.message, reflected.get(field).message);
    } else if (field.fieldKind === "list" && field.listKind === "message") {
      for (const item of Reflect.get(message, field.localName) as Message[])
        withJson(field.message, item);
    }
  }
  // A copy such as `{ ...instance }` has no `toJSON`, and this is its only bigint outside a part that has one.
  if (schema === InstanceSchema)
    Object.defineProperty(message, "executionEpoch", { enumerable: false });
  const value = () => toJson(schema, message, { alwaysEmitImplicit: true });
  return Object.defineProperty(message, "toJSON", { value, configurable: true });
}
