// The server side of gRPC, on Node's HTTP/2. Connect's server would load the whole of `fetch` for
// its headers, and every pause and resume would carry that.

import type { ServerHttp2Stream } from "node:http2";
import {
  create,
  type DescMethod,
  type Message,
  type MessageInitShape,
  type MessageShape,
} from "@bufbuild/protobuf";
import { BaristaError, invalid } from "../../core/errors.js";
import { readMessages, writeMessage } from "./messages.js";

/** Without a date of ours, Node.js adds one that it caches with a timer. */
const HEADERS = { "content-type": "application/grpc", date: "Thu, 01 Jan 1970 00:00:00 GMT" };

/**
 * `closed` aborts when the stream is over, whether it ended or broke. In a stream, the bytes of a
 * request are overwritten by the next one, and those of a reply may be once the next is asked for.
 */
export type Handler<M extends Pick<DescMethod, "input" | "output" | "methodKind">> = (
  request: M["methodKind"] extends "client_streaming" | "bidi_streaming"
    ? AsyncIterable<MessageShape<M["input"]>>
    : MessageShape<M["input"]>,
  closed: AbortSignal,
) => M["methodKind"] extends "server_streaming" | "bidi_streaming"
  ? AsyncIterable<MessageInitShape<M["output"]>>
  : MessageInitShape<M["output"]> | Promise<MessageInitShape<M["output"]>>;

type Reply = Record<string, unknown>;
export type UntypedHandler = (request: unknown, closed: AbortSignal) => unknown;

/** Ends a call before any of its messages is read. */
export function refuseCall(stream: ServerHttp2Stream, error: BaristaError): void {
  stream.respond({ ...HEADERS, ...statusOf(error) }, { endStream: true });
}

/** Serves one call to its end. Whatever the handler throws becomes the call's status. */
export async function serveCall(
  stream: ServerHttp2Stream,
  method: DescMethod,
  handler: UntypedHandler,
): Promise<void> {
  const closed = new AbortController();
  stream.once("close", () => closed.abort("closed"));
  stream.respond(HEADERS, { waitForTrailers: true });
  const requests = readMessages(stream, method.input);
  const bidi = method.methodKind === "bidi_streaming";
  let status: Record<string, string | number> = { "grpc-status": 0 };
  try {
    const manyRequests = bidi || method.methodKind === "client_streaming";
    const result = handler(manyRequests ? requests : await only(requests), closed.signal);
    const manyReplies = bidi || method.methodKind === "server_streaming";
    for await (const reply of (manyReplies ? result : [result]) as AsyncIterable<Reply>) {
      await writeMessage(stream, method.output, create(method.output, reply), closed.signal);
    }
  } catch (error) {
    status = statusOf(BaristaError.from(error));
  }
  stream.once("wantTrailers", () => stream.sendTrailers(status)).end();
  // What the client still sends is discarded, or it would fill the connection's window.
  await requests.return(undefined);
  stream.resume();
}

async function only(requests: AsyncGenerator<Message>): Promise<Message> {
  const first = await requests.next();
  if (first.done || !(await requests.next()).done) throw invalid("Send exactly one message.");
  return first.value;
}

function statusOf({ code, message }: BaristaError) {
  return { "grpc-status": code, "grpc-message": encodeURIComponent(message) };
}
