// ACP on stdio is JSON-RPC with one message to a line. Either peer may send anything, and may speak
// a newer version, so only the envelope has a type here.
import type { Readable, Writable } from "node:stream";
import { BaristaError } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";

const MAX_LINE_BYTES = 64 << 20;
const NEWLINE = Buffer.from("\n");

export const METHOD_NOT_FOUND = -32601;
export const INTERNAL_ERROR = -32603;

export type Fields = Record<string, unknown>;

/** A request has an id and a method, a notification only a method, and a response only an id. */
export interface Message extends Fields {
  id?: unknown;
  method?: unknown;
  params?: unknown;
  result?: unknown;
}

export interface Line {
  /** As they came, with the newline. */
  bytes: Buffer;
  /** Unset if the line is not JSON-RPC. */
  message?: Message;
}

/** The fields of an object, and none for anything else. */
export function fieldsOf(value: unknown): Fields {
  return isObject(value) ? value : {};
}

export function isRequest(message: Message): boolean {
  return message.id !== undefined && message.method !== undefined;
}

export function errorResponse(id: unknown, code: number, message: string): Message {
  return { jsonrpc: "2.0", id, error: { code, message } };
}

export function encode(message: Message): Buffer {
  return Buffer.from(`${JSON.stringify(message)}\n`);
}

/** The lines of a stream, only as fast as they are taken. A batch gives a line for each message. */
export async function* readLines(stream: Readable, sender: string): AsyncGenerator<Line> {
  let parts: Buffer[] = [];
  let sizeBytes = 0;
  for await (let chunk of stream as AsyncIterable<Buffer>) {
    for (let end = chunk.indexOf(NEWLINE); end >= 0; end = chunk.indexOf(NEWLINE)) {
      yield* parse(Buffer.concat([...parts, chunk.subarray(0, end + 1)]));
      chunk = chunk.subarray(end + 1);
      parts = [];
      sizeBytes = 0;
    }
    parts.push(chunk);
    sizeBytes += chunk.length;
    if (sizeBytes > MAX_LINE_BYTES) {
      const message = `The ${sender} has sent ${MAX_LINE_BYTES >> 20} MiB without a newline. Check that it speaks ACP.`;
      throw new BaristaError(ErrorReason.RESOURCES_EXHAUSTED, message);
    }
  }
  yield* parse(Buffer.concat([...parts, NEWLINE]));
}

/** Resolves once the stream has taken the bytes, or has closed. */
export function send(to: Writable, bytes: Buffer): Promise<void> {
  return new Promise((resolve) => {
    const goOn = () => {
      to.off("close", goOn);
      resolve();
    };
    if (to.writable) to.on("close", goOn).write(bytes, goOn);
    else resolve();
  });
}

function parse(bytes: Buffer): Line[] {
  const text = bytes.toString().trim();
  if (!text) return [];
  try {
    const value: unknown = JSON.parse(text);
    if (isMessage(value)) return [{ bytes, message: value }];
    if (Array.isArray(value) && value.length > 0 && value.every(isMessage)) {
      return value.map((message) => ({ bytes: encode(message), message }));
    }
  } catch {
    // A line that is not JSON is passed on unparsed.
  }
  return [{ bytes }];
}

function isMessage(value: unknown): value is Message {
  return isObject(value) && "jsonrpc" in value;
}

function isObject(value: unknown): value is Fields {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}
