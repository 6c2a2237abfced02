import { type ClientHttp2Session, connect } from "node:http2";
import type { Duplex } from "node:stream";
import { MAX_HEADER_BYTES } from "../core/http-headers.js";
import { SESSION_MEMORY_MB } from "../core/http2.js";

/** A server of HTTP/1.1 that waits for the rest of a request never answers the preface. */
const PREFACE_TIMEOUT_MS = 3000;

/** One HTTP/2 connection to each of an instance's ports that speaks it. */
export class Http2Sessions {
  readonly #sessions = new Map<number, Promise<ClientHttp2Session | undefined>>();

  constructor(private readonly open: (port: number) => Promise<Duplex>) {}

  /** It gives nothing if the server does not speak HTTP/2. That is remembered, unless the caller `insists`. */
  async to(port: number, insists: boolean): Promise<ClientHttp2Session | undefined> {
    const earlier = this.#sessions.get(port);
    if (earlier) {
      const session = await earlier.catch(() => null);
      if (session ? !session.closed && !session.destroyed : session === undefined && !insists)
        return session ?? undefined;
    }
    if (this.#sessions.get(port) === earlier || !this.#sessions.has(port))
      this.#sessions.set(
        port,
        this.open(port).then((socket) => greet(socket, insists)),
      );
    return this.#sessions.get(port);
  }

  /** Each closes once its requests have ended. */
  close(): void {
    for (const opening of this.#sessions.values())
      opening.then(
        (it) => it?.close(),
        () => {},
      );
    this.#sessions.clear();
  }
}

function greet(socket: Duplex, isPatient: boolean): Promise<ClientHttp2Session | undefined> {
  const session = connect("http://workload", {
    createConnection: () => socket,
    settings: { enablePush: false, maxHeaderListSize: MAX_HEADER_BYTES },
    maxSessionMemory: SESSION_MEMORY_MB,
  });
  const timer = setTimeout(() => session.destroy(), (isPatient ? 10 : 1) * PREFACE_TIMEOUT_MS);
  return new Promise<ClientHttp2Session | undefined>((resolve) => {
    session.once("remoteSettings", () => resolve(session));
    // Each stream reports a failure to its own request.
    session.on("error", () => {}).once("close", () => resolve(undefined));
  }).finally(() => clearTimeout(timer));
}
