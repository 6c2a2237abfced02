// The server side of gRPC, on Node's HTTP/2. Connect's server would load the whole of `fetch` for
// its headers, and every pause and resume would carry that.

import { once } from "node:events";
import type { ServerHttp2Stream } from "node:http2";
import {
  create,
  type DescMethod,
  fromBinary,
  type Message,
  type MessageInitShape,
  type MessageShape,
  toBinary,
} from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { BaristaError, invalid, messageOf } from "../../core/errors.js";
import { statusError } from "../errors.js";

/** A chunk of 1 MiB, and room for the message around it. */
const MAX_MESSAGE_BYTES = (1 << 20) + 1024;
/** Before each message come a flag for compression, and its length in four bytes. */
const PREFIX_BYTES = 5;
/** Without a date of ours, Node.js adds one that it caches with a timer. */
const HEADERS = { "content-type": "application/grpc", date: "Thu, 01 Jan 1970 00:00:00 GMT" };

/** `closed` aborts when the stream is over, whether it ended or broke. */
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
  const requests = readMessages(stream, method);
  const bidi = method.methodKind === "bidi_streaming";
  let status: Record<string, string | number> = { "grpc-status": 0 };
  try {
    const manyRequests = bidi || method.methodKind === "client_streaming";
    const result = handler(manyRequests ? requests : await only(requests), closed.signal);
    const manyReplies = bidi || method.methodKind === "server_streaming";
    for await (const reply of (manyReplies ? result : [result]) as AsyncIterable<Reply>) {
      await writeMessage(
        stream,
        toBinary(method.output, create(method.output, reply)),
        closed.signal,
      );
    }
  } catch (error) {
    status = statusOf(BaristaError.from(error));
  }
  stream.once("wantTrailers", () => stream.sendTrailers(status)).end();
  // What the client still sends is discarded, or it would fill the connection's window.
  await requests.return(undefined);
  stream.resume();
}

async function* readMessages(
  stream: ServerHttp2Stream,
  method: DescMethod,
): AsyncGenerator<Message> {
  let parts: Buffer[] = [];
  let heldBytes = 0;
  let bodyBytes: number | undefined;
  for await (const part of stream.iterator({ destroyOnReturn: false })) {
    parts.push(part);
    heldBytes += part.length;
    while (heldBytes >= (bodyBytes ?? PREFIX_BYTES)) {
      const held = parts.length === 1 && parts[0] ? parts[0] : Buffer.concat(parts);
      const taken = held.subarray(0, bodyBytes ?? PREFIX_BYTES);
      heldBytes -= taken.length;
      parts = heldBytes > 0 ? [held.subarray(taken.length)] : [];
      if (bodyBytes === undefined) {
        bodyBytes = lengthIn(taken);
      } else {
        bodyBytes = undefined;
        yield decode(method, taken);
      }
    }
  }
  if (heldBytes > 0 || bodyBytes !== undefined) throw invalid("The last message was cut short.");
}

function lengthIn(prefix: Buffer): number {
  if (prefix[0] !== 0) throw statusError(Code.Unimplemented, "Send messages uncompressed.");
  const bytes = prefix.readUInt32BE(1);
  if (bytes <= MAX_MESSAGE_BYTES) return bytes;
  const message = `A message has ${bytes} bytes. Send at most ${MAX_MESSAGE_BYTES} in each.`;
  throw statusError(Code.ResourceExhausted, message);
}

function decode({ input }: DescMethod, body: Buffer): Message {
  try {
    return fromBinary(input, body);
  } catch (error) {
    throw invalid(`A message is not a valid ${input.name}: ${messageOf(error)}.`);
  }
}

async function only(requests: AsyncGenerator<Message>): Promise<Message> {
  const first = await requests.next();
  if (first.done || !(await requests.next()).done) throw invalid("Send exactly one message.");
  return first.value;
}

/** Waits while the client is not reading, and throws once the stream is over. */
async function writeMessage(stream: ServerHttp2Stream, body: Uint8Array, closed: AbortSignal) {
  if (stream.destroyed) throw statusError(Code.Canceled, "The stream is closed.");
  const prefix = Buffer.alloc(PREFIX_BYTES);
  prefix.writeUInt32BE(body.length, 1);
  if (!stream.write(Buffer.concat([prefix, body]))) await once(stream, "drain", { signal: closed });
}

function statusOf({ code, message }: BaristaError) {
  return { "grpc-status": code, "grpc-message": encodeURIComponent(message) };
}
