import { once } from "node:events";
import { Socket } from "node:net";
import { invalid, notFound } from "../../core/errors.js";
import type { TunnelFrame } from "../../gen/barista/guest/v1alpha1/guest_pb.js";

/** A server that is told "localhost" may have bound either. */
const LOOPBACK = ["127.0.0.1", "::1"];

/** A server may answer an upload early and close. A failed write must not discard that answer. */
class SocketIgnoringWriteErrors extends Socket {
  override _write(data: Buffer, encoding: BufferEncoding, done: () => void): void {
    super._write(data, encoding, () => done());
  }
}

/** Joins a call to a TCP port on the loopback. */
export async function* tunnel(frames: AsyncIterable<TunnelFrame>, closed: AbortSignal) {
  const input = frames[Symbol.asyncIterator]();
  const { port = 0 }: Partial<TunnelFrame> = (await input.next()).value ?? {};
  if (port < 1 || port > 65_535) throw invalid("The first frame of a tunnel names a port.");
  const socket = await dial(port, closed);

  async function sendInput() {
    for await (const { data } of { [Symbol.asyncIterator]: () => input }) {
      await new Promise((written) => socket.write(data, written));
    }
    socket.end();
  }
  try {
    sendInput().catch(() => socket.destroy());
    yield {};
    for await (const data of socket) yield { data };
  } finally {
    socket.destroy();
  }
}

async function dial(port: number, signal: AbortSignal): Promise<Socket> {
  for (const host of LOOPBACK) {
    const socket = new SocketIgnoringWriteErrors({ signal }).on("error", () => {});
    socket.setNoDelay().connect(port, host);
    if (await once(socket, "connect").catch(() => undefined)) return socket;
  }
  throw notFound(`Nothing listens on port ${port}.`);
}
