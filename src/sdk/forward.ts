import { once } from "node:events";
import { Duplex, PassThrough } from "node:stream";
import { anyOf } from "../client/aborts.js";
import type { Connection } from "../client/connection.js";
import { CHUNK_BYTES } from "../core/chunks.js";
import { portNumber } from "./policy.js";

/** A TCP connection to a port of an instance, through the node. It resolves once that is made. */
export async function dial(
  connection: Connection,
  instanceId: string,
  port: number,
  stop?: AbortSignal,
): Promise<Duplex> {
  const closed = new AbortController();
  const signal = anyOf(closed.signal, stop);
  const input = new PassThrough();
  const first = { instanceId, port: portNumber(port) };
  async function* frames() {
    yield first;
    for await (const chunk of input) {
      for (let at = 0; at < chunk.length; at += CHUNK_BYTES)
        yield { data: chunk.subarray(at, at + CHUNK_BYTES) };
    }
    yield { end: true };
  }
  const replies = connection.rpc.forward(frames(), { signal })[Symbol.asyncIterator]();
  await replies.next();

  let hasEnded = false;
  const socket = new Duplex({
    write: (chunk, _, done) => void input.write(chunk, done),
    final(done) {
      input.end();
      // To close now would cancel the call, with data still on its way.
      over.then(() => done(), done);
    },
    read: () => void socket.emit("wanted"),
    destroy(error, done) {
      closed.abort();
      input.destroy();
      done(error);
    },
  });
  const over = (async () => {
    for await (const { data, end } of { [Symbol.asyncIterator]: () => replies }) {
      hasEnded ||= end;
      if (end) socket.push(null);
      else if (!socket.push(data)) await once(socket, "wanted", { signal });
    }
  })();
  // The other end may close without reading all, which is no failure once it has said all.
  over.catch((error) => socket.destroy(hasEnded ? undefined : error));
  return socket;
}
