import { Readable, Writable } from "node:stream";
import { setImmediate } from "node:timers/promises";
import { create, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { encodeEnvelope } from "@connectrpc/connect/protocol";
import fc from "fast-check";
import { expect, test } from "vitest";
import { FileChunkSchema } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { MAX_MESSAGE_BYTES, readMessages, writeMessage } from "./messages.js";

const chunk = (init: MessageInitShape<typeof FileChunkSchema>) => create(FileChunkSchema, init);
const hex = (bytes: Uint8Array) => Buffer.from(bytes).toString("hex");
const neverClosed = new AbortController().signal;

async function read(parts: Uint8Array[]): Promise<string[]> {
  const found: string[] = [];
  const stream = Readable.from(parts.map((part) => Buffer.from(part)));
  for await (const message of readMessages(stream, FileChunkSchema)) {
    found.push(hex(toBinary(FileChunkSchema, chunk(message))));
  }
  return found;
}

test("messages arrive whole however the stream is cut up, though the writer reuses its buffer", async () => {
  const size = fc.oneof(fc.nat(3), fc.nat(40_000));
  const plans = fc.array(fc.record({ bytes: size, eof: fc.boolean() }), { maxLength: 5 });
  const law = fc.asyncProperty(plans, fc.array(size), async (messages, cuts) => {
    const sent: Buffer[] = [];
    const slowStream = new Writable({
      async write(data: Buffer, _encoding, done) {
        await setImmediate();
        sent.push(Buffer.from(data));
        done();
      },
      highWaterMark: 1 << 20,
    });
    const buffer = Buffer.alloc(40_000);
    const expected: string[] = [];
    for (const [index, { bytes, eof }] of messages.entries()) {
      const message = chunk({ data: buffer.fill(index + 1).subarray(0, bytes), eof });
      expected.push(hex(toBinary(FileChunkSchema, message)));
      await writeMessage(slowStream, FileChunkSchema, message, neverClosed);
    }
    await new Promise((ended) => slowStream.end(ended));

    const wire = Buffer.concat(sent);
    let at = 0;
    const parts = [...cuts, wire.length].map((bytes) => {
      at += bytes;
      return wire.subarray(at - bytes, at);
    });
    expect(await read(parts)).toEqual(expected);
  });
  await fc.assert(law, { seed: Number(process.env.SEED ?? 1) });
});

test("a message that is cut short, or too large, is refused", async () => {
  const whole = encodeEnvelope(0, toBinary(FileChunkSchema, chunk({ eof: true })));
  for (let bytes = 1; bytes < whole.length; bytes++) {
    await expect(read([whole.subarray(0, bytes)])).rejects.toThrow("cut short");
  }
  const large = encodeEnvelope(0, new Uint8Array(MAX_MESSAGE_BYTES + 1));
  await expect(read([large])).rejects.toMatchObject({ code: Code.ResourceExhausted });
});

test("a large write that nobody reads fails once the stream is over", async () => {
  const closed = new AbortController();
  const message = chunk({ data: new Uint8Array(1 << 20) });
  const stuck = new Writable({ write() {} });
  const writing = writeMessage(stuck, FileChunkSchema, message, closed.signal);
  closed.abort();
  await expect(writing).rejects.toMatchObject({ code: Code.Canceled });
});
