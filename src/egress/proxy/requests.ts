// Serves a guest's HTTP on one connection, and passes each request on to one host. Nothing is buffered, no
// redirect is followed, and no stream has a time limit.
import {
  Agent,
  type ClientRequest,
  createServer,
  type IncomingMessage,
  type OutgoingHttpHeaders,
  ServerResponse,
  request as send,
} from "node:http";
import {
  createServer as createHttp2Server,
  type Http2ServerRequest,
  type Http2ServerResponse,
} from "node:http2";
import type { Socket } from "node:net";
import type { Duplex } from "node:stream";
import { pipeline } from "node:stream/promises";
import { messageOf } from "../../core/errors.js";
import {
  forClient,
  headOf,
  hopByHop,
  MAX_HEADER_BYTES,
  type Pair,
  pairsOf,
} from "../../core/http-headers.js";
import { SESSION_MEMORY_MB } from "../../core/http2.js";
import { sendText } from "../../core/send-text.js";
import { hostName } from "../../network/domains.js";
import type { Guest } from "./guests.js";
import { withoutPort } from "./opening.js";
import { Refusal } from "./route.js";
import { splice } from "./splice.js";
import type { Swapped } from "./swaps.js";

/** For each instance. Node.js reads pipelined requests without limit, so those count too. */
const MAX_OPEN_REQUESTS = 1024;
const MAX_STREAMS = 128;
/** Below any common server's own limit, so that none closes a connection just as it is used again. */
const UPSTREAM_IDLE_MS = 4000;
/** The header tells the proxy's own answers from the host's. */
export const OWN_ANSWER = { "barista-egress": "refused" };

type Request = IncomingMessage | Http2ServerRequest;
type Response = ServerResponse | Http2ServerResponse;

/** The host at the other end of a guest's connection. */
export interface Origin {
  name: string;
  connect(): Promise<Socket>;
  /** What is sent in the place of a request's path and headers. */
  rewrite(path: string, headers: OutgoingHttpHeaders): Swapped & { path: string };
  onFailure(error: unknown): void;
}

/** A request that is refused before any of it is sent on. */
class BadRequest extends Refusal {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}

/** The connection to the host could not be made. */
class NotReached extends Error {}

/** Its connections to the host belong to this one of the guest's, and end with it. */
export function serveRequests(
  guest: Guest,
  socket: Socket,
  origin: Origin,
  isHttp2: boolean,
): void {
  const agent = agentFor(guest, origin);
  socket.once("close", () => agent.destroy());

  function handle(request: Request, response: Response, isUpgrade = false): void {
    guest.openRequests++;
    const ended = new AbortController();
    const end = () => ended.abort("closed");
    ended.signal.addEventListener("abort", () => {
      guest.openRequests--;
      socket.off("close", end);
    });
    // A pipelined request's response never closes if its connection does.
    socket.once("close", end);
    response.once("close", end);
    const exchange = { request, response, isUpgrade, ended: ended.signal };
    pass(guest, exchange, origin, agent).catch((error) => {
      if (error instanceof Refusal || error instanceof NotReached) origin.onFailure(error);
      if (guest.openRequests > 2 * MAX_OPEN_REQUESTS) socket.destroy();
      refuse(response, error);
    });
  }

  socket.setMaxListeners(0);
  const server = isHttp2 ? http2Server(handle) : http1Server(handle);
  server.emit("connection", socket);
  if (!isHttp2) socket.resume();
}

function http2Server(handle: (request: Request, response: Response) => void) {
  const settings = { maxConcurrentStreams: MAX_STREAMS, maxHeaderListSize: MAX_HEADER_BYTES };
  return createHttp2Server({ settings, maxSessionMemory: SESSION_MEMORY_MB }, handle);
}

function http1Server(handle: (request: Request, response: Response, isUpgrade?: boolean) => void) {
  const options = { requestTimeout: 0, keepAliveTimeout: 0, maxHeaderSize: MAX_HEADER_BYTES };
  return createServer(options, handle).on("upgrade", (request, socket: Socket, head) => {
    socket.unshift(head);
    const response = new ServerResponse(request);
    try {
      response.assignSocket(socket);
    } catch {
      // The connection cannot be handed over while it still owes an answer.
      return void socket.destroy();
    }
    response.shouldKeepAlive = false;
    socket.on("drain", () => response.emit("drain"));
    response.once("finish", () => socket.destroySoon());
    handle(request, response, true);
  });
}

function agentFor(guest: Guest, origin: Origin): Agent {
  return new (class extends Agent {
    override createConnection(_: unknown, done?: (error: Error | null, socket: Duplex) => void) {
      // A request that its client cancels leaves this behind, so it is counted too.
      guest.openDials++;
      const connecting = origin.connect().finally(() => guest.openDials--);
      connecting.then(
        (socket) => done?.(null, socket),
        (error) =>
          done?.(
            error instanceof Refusal ? error : new NotReached(messageOf(error)),
            undefined as never,
          ),
      );
      return undefined;
    }
  })({ keepAlive: true, timeout: UPSTREAM_IDLE_MS });
}

interface Exchange {
  request: Request;
  response: Response;
  isUpgrade: boolean;
  ended: AbortSignal;
}

async function pass(guest: Guest, exchange: Exchange, origin: Origin, agent: Agent): Promise<void> {
  const { request, response, ended } = exchange;
  if (Math.max(guest.openRequests, guest.openDials) > MAX_OPEN_REQUESTS)
    throw new BadRequest(429, `The instance has ${MAX_OPEN_REQUESTS} requests open.`);
  const { path, headers, hide } = origin.rewrite(
    request.url ?? "",
    headersOf(exchange, origin.name),
  );
  const outgoing = send({
    agent,
    method: request.method,
    path,
    headers,
    maxHeaderSize: MAX_HEADER_BYTES,
  });
  ended.addEventListener("abort", () => response.writableEnded || outgoing.destroy());
  const { answer, upgraded } = await answerTo(outgoing, exchange);
  const hidden = (pairs: Pair[]) => pairs.map(([name, value]): Pair => [name, hide(value)]);
  if (upgraded) {
    request.socket.write(headOf("HTTP/1.1 101 Switching Protocols", hidden(pairsOf(answer))));
    return splice(request.socket, upgraded);
  }
  for (const [name, value] of hidden(forClient(answer))) {
    const earlier = response.getHeader(name);
    response.setHeader(name, earlier === undefined ? value : [earlier, value].flat().map(String));
  }
  response.writeHead(answer.statusCode ?? 502);
  // A stream's first bytes may be long in coming.
  if (response instanceof ServerResponse && answer.readableLength === 0) response.flushHeaders();
  await pipeline(answer, response);
}

function headersOf({ request, isUpgrade }: Exchange, name: string): OutgoingHttpHeaders {
  const { headers, method, url = "" } = request;
  const host = String(headers[":authority"] ?? headers.host ?? "");
  // A server that has several sites would take the request to the one that it names.
  if (hostName(withoutPort(host)) !== name || !url.startsWith("/"))
    throw new BadRequest(
      421,
      `This connection is to ${name}, and the request is for another host.`,
    );
  if (method === "TRACE") throw new BadRequest(405, "TRACE would send the request's secrets back.");
  // The proxy has already answered an Expect header with 100 Continue.
  const dropped = hopByHop(request, "expect");
  const passed = Object.entries(headers).filter(([it]) => !it.startsWith(":") && !dropped.has(it));
  const isUnframed =
    "stream" in request && !request.stream.endAfterHeaders && !headers["content-length"];
  return {
    ...Object.fromEntries(passed),
    host,
    ...(isUnframed && { "transfer-encoding": "chunked" }),
    ...(isUpgrade && { connection: "Upgrade", upgrade: headers.upgrade }),
  };
}

function answerTo(outgoing: ClientRequest, { request, isUpgrade }: Exchange) {
  return new Promise<{ answer: IncomingMessage; upgraded?: Socket }>((resolve, reject) => {
    outgoing.on("error", reject).once("response", (answer) => resolve({ answer }));
    outgoing.once("close", () => reject(new Error("The host has closed the connection.")));
    if (isUpgrade) {
      outgoing.end().once("upgrade", (answer, upgraded, head) => {
        upgraded.setTimeout(0).unshift(head);
        resolve({ answer, upgraded });
      });
    } else {
      // Some clients read no answer until all of their body has been taken.
      outgoing.once("close", () => request.unpipe(outgoing).resume());
      request.pipe(outgoing);
    }
  });
}

/** Where the host has broken the exchange off, so does the proxy, and the client retries as it would have. */
function refuse(response: Response, error: unknown): void {
  const isOwn = error instanceof Refusal || error instanceof NotReached;
  if (!isOwn || response.headersSent) return void response.destroy(new Error("broken off"));
  const status = error instanceof BadRequest ? error.status : error instanceof Refusal ? 403 : 502;
  sendText(response, status, `Barista: ${error.message}\n`, OWN_ANSWER);
}
