import { type ClientHttp2Session, connect } from "node:http2";
import type { Duplex } from "node:stream";
import { setTimeout } from "node:timers/promises";
import { type Client, createClient, type Interceptor } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { withDeadline } from "../core/deadline.js";
import { BaristaError, hasErrno, messageOf } from "../core/errors.js";
import { TOKEN_HEADER } from "../core/guest-layout.js";
import { CONNECTION_WINDOW_BYTES, SESSION_MEMORY_MB, STREAM_WINDOW_BYTES } from "../core/http2.js";
import { GuestAgent } from "../gen/barista/guest/v1alpha1/guest_pb.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import { type Pinged, watchSilence } from "./silence.js";

/** The guest is untrusted, so this is all that one reply can make the node hold. */
const MAX_REPLY_BYTES = 1 << 20;
const CONNECT_TIMEOUT_MS = 20_000;
const ATTEMPTS_PER_LOOK = 10;

export type GuestClient = Client<typeof GuestAgent>;

export interface GuestChannel {
  readonly client: GuestClient;
  /** Aborted once the channel is closed. */
  readonly closed: AbortSignal;
  /** Resolves once there is a connection. A call makes one by itself. */
  connected(timeoutMs?: number): Promise<unknown>;
  /** Runs work during which the guest stands still, and so is not held to its pings. */
  whileFrozen(work: () => Promise<void>): Promise<void>;
  /** Breaks every stream on the channel, and refuses further calls. */
  close(): void;
}

export interface GuestEndpoint extends Pick<Pinged, "cpuSeconds"> {
  token: string;
  connect(signal: AbortSignal): Promise<Duplex>;
  isAlive(): Promise<boolean>;
}

/** One HTTP/2 connection to a guest agent. It is made on first use, and again if it breaks. */
export function openGuestChannel(endpoint: GuestEndpoint): GuestChannel {
  const closing = new AbortController();
  let current: Promise<ClientHttp2Session> | undefined;
  let isFrozen = false;

  async function session(timeoutMs = CONNECT_TIMEOUT_MS): Promise<ClientHttp2Session> {
    closing.signal.throwIfAborted();
    current ??= withDeadline(timeoutMs, closing.signal, (signal) => dial(endpoint, signal)).then(
      (socket) => startSession(socket, endpoint, () => isFrozen).once("close", forget),
      (error) => {
        forget();
        throw error;
      },
    );
    return current;
  }
  function forget(): void {
    current = undefined;
  }

  const withToken: Interceptor = (next) => (request) => {
    if (!request.header.has(TOKEN_HEADER)) request.header.set(TOKEN_HEADER, endpoint.token);
    return next(request);
  };
  const transport = createGrpcTransport({
    baseUrl: "http://guest",
    interceptors: [withToken],
    readMaxBytes: MAX_REPLY_BYTES,
    // Some replies go on to a client as they are, and must carry nothing but their own fields.
    binaryOptions: { readUnknownFields: false },
    acceptCompression: [],
    sessionManager: {
      authority: "http://guest",
      async request(method, path, headers, options) {
        const open = await session();
        const stream = open.request({ ...headers, ":method": method, ":path": path }, options);
        // Connect would leave a stream open for ever if its reply ends before its request does.
        return stream.once("end", () => stream.writableEnded || stream.close());
      },
      notifyResponseByteRead() {},
    },
  });

  return {
    client: createClient(GuestAgent, transport),
    closed: closing.signal,
    connected: session,
    async whileFrozen(work) {
      isFrozen = true;
      await work().finally(() => {
        isFrozen = false;
      });
    },
    close() {
      closing.abort(unreachable("The channel to the guest was closed."));
      current?.then((open) => open.destroy(closing.signal.reason), forget);
    },
  };
}

function startSession(
  socket: Duplex,
  { cpuSeconds }: GuestEndpoint,
  isFrozen: () => boolean,
): ClientHttp2Session {
  const session = connect("http://guest", {
    createConnection: () => socket,
    settings: { initialWindowSize: STREAM_WINDOW_BYTES, enablePush: false },
    maxSessionMemory: SESSION_MEMORY_MB,
  });
  session.once("connect", () => session.setLocalWindowSize(CONNECTION_WINDOW_BYTES));
  const ping = (onAnswer: () => void) =>
    session.destroyed || session.ping((error) => error || onAnswer());
  const endWatch = watchSilence({ ping, isFrozen, cpuSeconds }, (seconds) =>
    session.destroy(unreachable(`The guest agent has not answered for ${seconds} s.`)),
  );
  session.once("close", endWatch);
  // Each stream on the session reports the failure to its own caller.
  return session.on("error", () => {});
}

/** A guest that has just booted refuses connections until its agent listens. */
async function dial(endpoint: GuestEndpoint, signal: AbortSignal): Promise<Duplex> {
  for (let attempt = 0; ; attempt++) {
    try {
      return await endpoint.connect(signal);
    } catch (error) {
      const isFinal = signal.aborted || !hasErrno(error, "ECONNREFUSED");
      // A look at the sandbox costs more than an attempt, and the boot needs the processor.
      const looks = isFinal || attempt % ATTEMPTS_PER_LOOK === 0;
      if (looks && !(await endpoint.isAlive())) throw unreachable("The sandbox has ended.");
      if (isFinal) throw unreachable(`The guest agent does not answer (${messageOf(error)}).`);
      await setTimeout(Math.min(4 + attempt / 10, 100));
    }
  }
}

function unreachable(message: string): BaristaError {
  return new BaristaError(ErrorReason.GUEST_UNREACHABLE, message);
}
