import { Duplex, PassThrough, Readable } from "node:stream";
import { Code, ConnectError } from "@connectrpc/connect";
import type { GuestChannel } from "./guest-channel.js";
import { guestUnreachable } from "./guest-errors.js";

/**
 * A connection to a port on the guest's loopback, through its agent, or none if nothing listens
 * there. The signal limits only the opening.
 */
export async function openTunnel(
  { client }: GuestChannel,
  port: number,
  signal: AbortSignal,
): Promise<Duplex | undefined> {
  const writable = new PassThrough();
  const call = new AbortController();
  const end = () => {
    call.abort();
    writable.end();
  };

  async function* toGuest() {
    yield { port };
    for await (const data of writable.iterator({ destroyOnReturn: false })) yield { data };
  }
  const frames = client.tunnel(toGuest(), call)[Symbol.asyncIterator]();
  async function* fromGuest() {
    for await (const { data } of { [Symbol.asyncIterator]: () => frames }) yield data;
  }

  signal.throwIfAborted();
  signal.addEventListener("abort", end);
  try {
    await frames.next();
  } catch (error) {
    end();
    if (ConnectError.from(error).code === Code.NotFound) return undefined;
    throw guestUnreachable(error);
  } finally {
    signal.removeEventListener("abort", end);
  }
  const readable = Readable.from(fromGuest(), { objectMode: false });
  const tunnel = Duplex.from({ readable, writable }).on("error", () => {});
  // An HTTP agent would take a half-open tunnel for a connection that it can reuse.
  tunnel.once("end", () => tunnel.destroy());
  // An HTTP agent calls this on each connection that it uses again.
  return Object.assign(tunnel.once("close", end), { ref() {} });
}
