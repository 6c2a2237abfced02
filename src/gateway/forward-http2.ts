import { once } from "node:events";
import {
  type ClientHttp2Session,
  constants,
  type Http2ServerRequest,
  type IncomingHttpHeaders,
} from "node:http2";
import type { Exchange } from "./forward.js";
import { forWorkload } from "./headers.js";

const { NGHTTP2_NO_ERROR, NGHTTP2_CANCEL, NGHTTP2_FLAG_END_STREAM } = constants;

/** Joins a client's HTTP/2 stream to one of the workload's, with the trailers that gRPC needs. */
export async function forwardHttp2(exchange: Exchange, session: ClientHttp2Session): Promise<void> {
  const { request, cookie, signal, onInput } = exchange;
  const client = (request as unknown as Http2ServerRequest).stream;
  const { host, "transfer-encoding": _, ...headers } = forWorkload(exchange);
  const pseudo = { ":method": request.method, ":path": request.url, ":authority": String(host) };
  const te = request.headers.te ? { te: "trailers" } : {};
  signal.throwIfAborted();
  const outgoing = session.request(
    { ...headers, ...te, ...pseudo },
    { endStream: client.endAfterHeaders, signal },
  );
  let trailers: IncomingHttpHeaders = {};
  outgoing
    .on("error", () => {})
    .once("trailers", (received) => {
      trailers = received;
      // Node.js takes the reset that may follow for a failure while the request is still open.
      request.unpipe(outgoing);
      outgoing.end();
    });
  const closed = new Promise<never[]>((resolve) => outgoing.once("close", () => resolve([])));
  if (!client.endAfterHeaders) request.on("data", onInput).pipe(outgoing);
  // A call may be a stream that goes on for as long as its client likes.
  const streaming = setTimeout(exchange.onEndless, 1000);

  try {
    const [answer, flags] = await Promise.race([once(outgoing, "response"), closed]);
    if (!answer) throw new Error("it reset the stream");
    await exchange.resumed;
    signal.throwIfAborted();
    const endStream = !!(flags & NGHTTP2_FLAG_END_STREAM);
    const cookies = cookie && { "set-cookie": [cookie, ...(answer["set-cookie"] ?? [])] };
    client.removeAllListeners("wantTrailers");
    client.respond({ ...answer, ...cookies }, { endStream, waitForTrailers: !endStream });
    if (endStream) return;
    client.once("wantTrailers", () => {
      try {
        client.sendTrailers(trailers);
      } catch (error) {
        // The workload has sent a name that HTTP/2 forbids.
        client.destroy(error as Error);
      }
    });
    for await (const chunk of outgoing.iterator({ destroyOnReturn: false })) {
      if (!client.write(chunk)) await once(client, "drain", { signal });
    }
    if (outgoing.rstCode && outgoing.rstCode !== NGHTTP2_NO_ERROR)
      throw new Error("it reset the stream");
    client.end();
  } finally {
    clearTimeout(streaming);
    if (!outgoing.closed) outgoing.close(NGHTTP2_CANCEL);
    request.unpipe(outgoing).resume();
    outgoing.resume();
  }
}
