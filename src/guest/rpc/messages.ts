// gRPC's messages on a stream. A large chunk goes through buffers that are used again, because under
// gVisor fresh memory costs far more than a copy does.

import { once } from "node:events";
import type { Readable, Writable } from "node:stream";
import {
  type DescMessage,
  fromBinary,
  type Message,
  ScalarType,
  toBinary,
} from "@bufbuild/protobuf";
import { reflect } from "@bufbuild/protobuf/reflect";
import { BinaryWriter, WireType } from "@bufbuild/protobuf/wire";
import { Code } from "@connectrpc/connect";
import { invalid, messageOf } from "../../core/errors.js";
import { statusError } from "../errors.js";

/** A chunk of 1 MiB, and room for the message around it. */
export const MAX_MESSAGE_BYTES = (1 << 20) + 1024;
/** Before each message come a flag for compression, and its length in four bytes. */
const PREFIX_BYTES = 5;
/** A field of bytes that is this long is sent from where it lies. */
const LARGE_BYTES = 16 << 10;

/** The bytes in a message stay valid only until the next message is asked for. */
export async function* readMessages(stream: Readable, type: DescMessage): AsyncGenerator<Message> {
  const prefix = Buffer.alloc(PREFIX_BYTES);
  let room = Buffer.alloc(0);
  let filling = prefix;
  let filledBytes = 0;
  for await (const part of stream.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>) {
    for (let at = 0; at < part.length || filledBytes === filling.length; ) {
      const bytes = part.copy(filling, filledBytes, at);
      at += bytes;
      filledBytes += bytes;
      if (filledBytes < filling.length) break;
      filledBytes = 0;
      if (filling === prefix) {
        const bodyBytes = lengthIn(prefix);
        if (bodyBytes > room.length) room = Buffer.allocUnsafe(bodyBytes);
        filling = room.subarray(0, bodyBytes);
      } else {
        yield decode(type, filling);
        filling = prefix;
      }
    }
  }
  if (filledBytes > 0 || filling !== prefix) throw invalid("The last message was cut short.");
}

function lengthIn(prefix: Buffer): number {
  if (prefix[0] !== 0) throw statusError(Code.Unimplemented, "Send messages uncompressed.");
  const bytes = prefix.readUInt32BE(1);
  if (bytes <= MAX_MESSAGE_BYTES) return bytes;
  const message = `A message has ${bytes} bytes. Send at most ${MAX_MESSAGE_BYTES} in each.`;
  throw statusError(Code.ResourceExhausted, message);
}

function decode(type: DescMessage, body: Buffer): Message {
  try {
    return fromBinary(type, body);
  } catch (error) {
    throw invalid(`A message is not a valid ${type.name}: ${messageOf(error)}.`);
  }
}

/**
 * Waits while the client is not reading, and throws once the stream is over. When it has resolved,
 * the caller may overwrite the bytes that the message held.
 */
export async function writeMessage(
  stream: Writable,
  type: DescMessage,
  message: Message,
  closed: AbortSignal,
): Promise<void> {
  if (stream.destroyed) throw streamIsClosed();
  const { head, tail } = encode(type, message);
  const prefix = Buffer.alloc(PREFIX_BYTES);
  prefix.writeUInt32BE(head.length + (tail?.length ?? 0), 1);
  const start = Buffer.concat([prefix, head]);
  if (!tail) {
    if (!stream.write(start)) await once(stream, "drain", { signal: closed });
    return;
  }
  await new Promise<void>((resolve, reject) => {
    const settle = (failure: unknown) => {
      closed.removeEventListener("abort", settle);
      if (failure) reject(streamIsClosed());
      else resolve();
    };
    closed.addEventListener("abort", settle);
    stream.cork();
    stream.write(start);
    stream.write(tail, settle);
    stream.uncork();
  });
}

/** Protobuf takes fields in any order, so the content of a large one can come last, without a copy. */
function encode(type: DescMessage, message: Message): { head: Uint8Array; tail?: Uint8Array } {
  const rest = { ...message };
  const fields = reflect(type, rest);
  for (const field of type.fields) {
    if (field.fieldKind !== "scalar" || field.scalar !== ScalarType.BYTES) continue;
    const tail = fields.get(field) as Uint8Array;
    if (tail.length < LARGE_BYTES) continue;
    fields.clear(field);
    const writer = new BinaryWriter().raw(toBinary(type, rest));
    writer.tag(field.number, WireType.LengthDelimited).uint32(tail.length);
    return { head: writer.finish(), tail };
  }
  return { head: toBinary(type, message) };
}

function streamIsClosed() {
  return statusError(Code.Canceled, "The stream is closed.");
}
