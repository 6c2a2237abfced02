import {
  type Agent,
  type ClientRequest,
  type IncomingMessage,
  type ServerResponse,
  request as send,
} from "node:http";
import type { Duplex } from "node:stream";
import { pipeline } from "node:stream/promises";
import { hasErrno } from "../core/errors.js";
import { forClient, hasBody, headOf, MAX_HEADER_BYTES, pairsOf } from "../core/http-headers.js";
import { forWorkload } from "./headers.js";
import { isEncrypted } from "./tokens.js";

/** One request of a client's, on its way to a workload. */
export interface Exchange {
  request: IncomingMessage;
  response: ServerResponse;
  /** The request asks for another protocol, such as WebSocket. */
  isUpgrade: boolean;
  /** In place of the client's Host header. */
  host?: string;
  /** A Set-Cookie header of the gateway's own. */
  cookie?: string;
  /** Breaks the exchange off. */
  signal: AbortSignal;
  /** The answer is held back until this resolves. */
  resumed?: Promise<void>;
  /** Called if the answer is an upgrade or an event stream, which may never end. */
  onEndless(): void;
  /** Called when the client sends data, which counts as a use of the instance. */
  onInput(): void;
}

const SAFE_METHODS = ["GET", "HEAD", "OPTIONS"];
/** Writing this sends the headers. Unlike `flushHeaders`, it leaves their bytes as they are. */
const NOTHING = Buffer.alloc(0);

export const isGrpc = ({ headers }: IncomingMessage) =>
  /^application\/grpc($|[+;])/i.test(headers["content-type"] ?? "");

/**
 * A browser takes HTTP/2 wherever there is TLS, whatever the workload speaks. So only gRPC, and a client
 * that has chosen HTTP/2 without TLS, are reasons to try it on the workload.
 */
export function wantsHttp2(request: IncomingMessage): boolean {
  return request.httpVersionMajor === 2 && (isGrpc(request) || !isEncrypted(request));
}

/** Passes the request on and the answer back, both as streams. It resolves when the answer is over. */
export async function forward(exchange: Exchange, agent: Agent, port: number): Promise<void> {
  const { response, cookie } = exchange;
  const { answer, upgraded } = await sendRequest(exchange, agent, port);
  if (upgraded || /^text\/event-stream/i.test(answer.headers["content-type"] ?? "")) {
    exchange.onEndless();
  }
  if (upgraded) return relayUpgraded(exchange, answer, upgraded);
  if (exchange.resumed) await exchange.resumed;
  exchange.signal.throwIfAborted();
  const { statusCode = 0, statusMessage } = answer;
  if (statusCode < 200) throw new Error(`its status was ${statusCode}`);
  const headers = [...(cookie ? ["Set-Cookie", cookie] : []), ...forClient(answer).flat()];
  // HTTP/2 has no status message.
  if (exchange.request.httpVersionMajor > 1) response.writeHead(statusCode, headers);
  else response.writeHead(statusCode, statusMessage, headers);
  // A stream's first bytes may be long in coming.
  if (!answer.complete && answer.readableLength === 0) response.write(NOTHING);
  if (exchange.request.httpVersionMajor === 1) return pipeline(answer, response);
  // A pipeline would end the stream of HTTP/2 in order, even if the answer is cut short.
  await pipeline(answer, response, { end: false });
  response.end();
}

function sendRequest(exchange: Exchange, agent: Agent, port: number) {
  const { request, isUpgrade, signal } = exchange;
  const { method = "", url: path } = request;
  const headers = forWorkload(exchange);
  return new Promise<{ answer: IncomingMessage; upgraded?: Duplex }>((resolve, reject) => {
    const outgoing = send({
      agent,
      port,
      method,
      path,
      headers,
      signal,
      maxHeaderSize: MAX_HEADER_BYTES,
    });
    const onClose = () => reject(new Error("it closed the connection"));
    outgoing.once("close", onClose).once("response", (answer) => {
      // From here on a failure is the answer's, and the request must not be sent again.
      isRepeatable = false;
      resolve({ answer });
    });
    let isRepeatable = SAFE_METHODS.includes(method) && !hasBody(request);
    outgoing.on("error", (error) => {
      outgoing.off("close", onClose);
      // A server may close an idle connection at any moment.
      const wasStale = outgoing.reusedSocket && hasErrno(error, "ECONNRESET", "EPIPE");
      if (wasStale && isRepeatable) resolve(sendRequest(exchange, agent, port));
      else reject(error);
    });
    if (isUpgrade) {
      outgoing.once("upgrade", (answer, upgraded, head) => {
        upgraded.unshift(head);
        resolve({ answer, upgraded });
      });
    }
    if (hasBody(request)) sendBody(exchange, outgoing);
    else outgoing.end();
  });
}

/** A workload may answer before it has the body, and the upload then outlasts the exchange. */
function sendBody({ request, onInput }: Exchange, outgoing: ClientRequest): void {
  const { socket } = request;
  const abandon = () => outgoing.destroy();
  socket.once("close", abandon);
  request.once("end", () => socket.off("close", abandon));
  // Some clients read no answer until all of their body has been taken.
  outgoing.once("close", () => request.unpipe(outgoing).resume());
  outgoing.write(NOTHING);
  request.on("data", onInput).pipe(outgoing);
}

/** After an upgrade the gateway only carries bytes. */
async function relayUpgraded(exchange: Exchange, answer: IncomingMessage, upgraded: Duplex) {
  const { request, signal, onInput } = exchange;
  const client = request.socket;
  client.write(headOf("HTTP/1.1 101 Switching Protocols", pairsOf(answer)));
  // When the workload closes, both directions close, so that a silent client keeps nothing awake.
  pipeline(client, upgraded).catch(() => {});
  client.on("data", (bytes) => isControlFrame(bytes) || onInput());
  try {
    await pipeline(upgraded, client, { signal });
  } finally {
    upgraded.destroy();
    client.destroy();
  }
}

/** Whether the bytes are one ping, pong or close of a WebSocket client, which counts as no use. */
function isControlFrame(bytes: Buffer): boolean {
  const [first = 0, second = 0] = bytes;
  return (first & 0xf8) === 0x88 && bytes.length === 6 + (second & 0x7f);
}
