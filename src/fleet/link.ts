// One HTTP/2 connection to a peer, which is made when it is needed. Connect's own session manager waits for
// ever on a connection that closes while it is being checked, as that of a node that dies does.
import { type ClientHttp2Session, connect, type OutgoingHttpHeaders } from "node:http2";
import type { Socket } from "node:net";
import { SESSION_MEMORY_MB } from "../core/http2.js";

const PING_GAP_MS = 2000;
/** A peer that has calls open is given longer, since it may only be busy. */
const PING_TIMEOUT_MS = { idle: 3000, busy: 10_000 };

interface Connection {
  session: ClientHttp2Session;
  calls: number;
  heardMs: number;
  ping?: Promise<void>;
}

export class Link {
  readonly authority = "https://peer";
  #connection: Promise<Connection> | undefined;

  constructor(private readonly dial: () => Promise<Socket>) {}

  /** Throws unless the peer has answered a moment ago. */
  async open(): Promise<Connection> {
    for (;;) {
      this.#connection ??= this.#connect();
      const current = this.#connection;
      const drop = () => {
        if (this.#connection === current) this.#connection = undefined;
      };
      const connection = await current.catch((error) => {
        drop();
        throw error;
      });
      const isQuiet = performance.now() - connection.heardMs > PING_GAP_MS;
      if (isQuiet && connection.calls === 0) await ping(connection);
      if (isOpen(connection)) return connection;
      drop();
    }
  }

  async request(method: string, path: string, headers: OutgoingHttpHeaders) {
    const connection = await this.open();
    const stream = connection.session.request({ ...headers, ":method": method, ":path": path });
    connection.calls++;
    return stream.once("close", () => connection.calls--);
  }

  notifyResponseByteRead(): void {}

  async #connect(): Promise<Connection> {
    const socket = await this.dial();
    const options = { createConnection: () => socket, maxSessionMemory: SESSION_MEMORY_MB };
    // Its calls are told of an error.
    const session = connect(this.authority, options).on("error", () => {});
    const connection = { session, calls: 0, heardMs: 0 };
    const watch = setInterval(() => connection.calls > 0 && ping(connection), PING_GAP_MS).unref();
    session.once("close", () => clearInterval(watch)).unref();
    await new Promise((resolve) => session.once("connect", resolve).once("close", resolve));
    await ping(connection);
    if (!isOpen(connection)) throw new Error("it has closed the connection");
    return connection;
  }
}

const isOpen = ({ session }: Connection) => !session.closed && !session.destroyed;

/** Resolves when the peer has answered or the connection has ended. */
function ping(connection: Connection): Promise<void> {
  if (!isOpen(connection)) return Promise.resolve();
  const { session, calls } = connection;
  connection.ping ??= new Promise<void>((resolve) => {
    const giveUp = () => session.destroy(new Error("it does not answer a ping"));
    const timer = setTimeout(giveUp, PING_TIMEOUT_MS[calls > 0 ? "busy" : "idle"]);
    // A session that ends calls this too, with an error.
    session.ping((error) => {
      clearTimeout(timer);
      if (error) session.destroy(error);
      else connection.heardMs = performance.now();
      resolve();
    });
  }).finally(() => {
    connection.ping = undefined;
  });
  return connection.ping;
}
