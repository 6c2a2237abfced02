import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http2";
import { type AddressInfo, connect } from "node:net";
import { expect, onTestFinished, test } from "vitest";
import { openGuestChannel } from "../../channel/guest-channel.js";
import { CHUNK_BYTES } from "../../core/chunks.js";
import {
  GUEST_CONNECTION_WINDOW_BYTES,
  SESSION_MEMORY_MB,
  STREAM_WINDOW_BYTES,
} from "../../core/http2.js";
import { GuestAgent } from "../../gen/barista/guest/v1alpha1/guest_pb.js";
import { serveCall } from "./grpc.js";

async function* framesOf(bytes: Buffer) {
  for (let at = 0; at < bytes.length; at += CHUNK_BYTES) {
    yield { data: bytes.subarray(at, at + CHUNK_BYTES) };
  }
}

test("streams that carry much both ways at once arrive whole, though their buffers are used again", async () => {
  const settings = { initialWindowSize: STREAM_WINDOW_BYTES };
  const server = createServer({ settings, maxSessionMemory: SESSION_MEMORY_MB });
  server.on("connection", (socket) => socket.setNoDelay(true));
  server.on("session", (session) => session.setLocalWindowSize(GUEST_CONNECTION_WINDOW_BYTES));
  // Each reply lies in the very buffer that the next request is read into.
  server.on("stream", (stream) => {
    stream.on("error", () => {});
    void serveCall(stream, GuestAgent.method.tunnel, (frames) => frames);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const { port } = server.address() as AddressInfo;
  const channel = openGuestChannel({
    token: "",
    connect: async () => connect({ port, host: "127.0.0.1", noDelay: true }),
    isAlive: async () => true,
  });
  onTestFinished(() => {
    channel.close();
    server.close();
  });

  async function comesBackWhole(sent: Buffer): Promise<boolean> {
    const received: Uint8Array[] = [];
    for await (const { data } of channel.client.tunnel(framesOf(sent))) received.push(data);
    return Buffer.concat(received).equals(sent);
  }
  // The guest stops reading these, because nobody takes their replies.
  for (const _ of [1, 2, 3]) {
    await channel.client
      .tunnel(framesOf(Buffer.alloc(8 << 20)))
      [Symbol.asyncIterator]()
      .next();
  }
  // What was on its way when these were cancelled must not be missing from the connection's window.
  for (let round = 0; round < 30; round++) {
    const cancel = new AbortController();
    const replies = channel.client.tunnel(framesOf(Buffer.alloc(4 << 20)), cancel);
    await replies[Symbol.asyncIterator]().next();
    cancel.abort();
  }
  const streams = Array.from({ length: 16 }, () => comesBackWhole(randomBytes(2 << 20)));
  expect(await Promise.all(streams)).not.toContain(false);
});
