import { Agent, type ClientRequest, type ClientRequestArgs } from "node:http";
import { connect, type Socket } from "node:net";
import type { Duplex } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import { connect as connectTls } from "node:tls";
import type { GuestChannel } from "../channel/guest-channel.js";
import { openTunnel } from "../channel/tunnel.js";
import { withDeadline } from "../core/deadline.js";
import { hasErrno } from "../core/errors.js";
import { opened } from "../core/opened.js";
import { Http2Sessions } from "./http2-sessions.js";

const CONNECT_TIMEOUT_MS = 30_000;
/** A workload without a ready command may still be starting. */
const LISTEN_TIMEOUT_MS = 5000;
const SHORTEST_RETRY_GAP_MS = 4;
const LONGEST_RETRY_GAP_MS = 50;
/** Below any common server's own limit, so that none closes a connection just as it is used again. */
const IDLE_MS = 1000;
/** The old gVisor's checkpoint may drop a connection without a reset. TCP keepalive then detects that. */
const KEEPALIVE_DELAY_MS = 2000;

export class NothingListens extends Error {
  constructor() {
    super("nothing listens there");
  }
}

/** The connections to one instance's ports, from one start or resume until its next pause or stop. */
export class Connections extends Agent {
  readonly #idle = new Map<Duplex, NodeJS.Timeout>();
  readonly #directSockets = new Set<Socket>();
  readonly http2 = new Http2Sessions((port) => this.#openForHttp(port, "h2"));
  #isRetired = false;

  constructor(
    /** Empty if the instance is not on the node's network. */
    private readonly address: string,
    private readonly channel: () => GuestChannel,
    private readonly usesTls: (port: number) => boolean,
  ) {
    super({ keepAlive: true });
  }

  /** Closes the idle connections, and from now on each other one when its request ends. */
  retire(): void {
    this.#isRetired = true;
    this.http2.close();
    this.#closeIdle();
  }

  /** A guest answers nothing during a checkpoint, however long that takes, so keepalive waits for its end. */
  setFrozen(isFrozen: boolean): void {
    this.#closeIdle();
    this.http2.close();
    for (const socket of this.#directSockets) socket.setKeepAlive(!isFrozen, KEEPALIVE_DELAY_MS);
  }

  override createConnection(
    { port }: ClientRequestArgs,
    done?: (error: Error | null, socket: Duplex) => void,
  ): undefined {
    this.#openForHttp(Number(port), "http/1.1").then(
      (socket) =>
        done?.(
          null,
          socket.once("close", () => this.#endIdling(socket)),
        ),
      (error) => done?.(error, undefined as never),
    );
  }

  override keepSocketAlive(socket: Duplex): boolean {
    if (this.#isRetired) return false;
    this.#idle.set(socket, setTimeout(() => socket.destroy(), IDLE_MS).unref());
    return true;
  }

  override reuseSocket(socket: Duplex, request: ClientRequest): void {
    this.#endIdling(socket);
    super.reuseSocket(socket, request);
  }

  #closeIdle(): void {
    for (const socket of this.#idle.keys()) socket.destroy();
  }

  #endIdling(socket: Duplex): void {
    clearTimeout(this.#idle.get(socket));
    this.#idle.delete(socket);
  }

  /** A connection that is nobody else's. The signal limits only the opening. */
  open(port: number, signal: AbortSignal = new AbortController().signal): Promise<Duplex> {
    return withDeadline(CONNECT_TIMEOUT_MS, signal, (deadline) => this.#open(port, deadline));
  }

  async #openForHttp(port: number, protocol: string): Promise<Duplex> {
    const socket = await this.open(port);
    // The link to the guest is the node's own, and its certificate is rarely for any name.
    const options = { socket, rejectUnauthorized: false, ALPNProtocols: [protocol] };
    return this.usesTls(port) ? connectTls(options) : socket;
  }

  /** Connects directly, which is faster, or else through the agent, which can reach the loopback. */
  async #open(port: number, signal: AbortSignal): Promise<Duplex> {
    const beganMs = performance.now();
    for (let nextTunnelMs = 0; ; ) {
      const waitedMs = performance.now() - beganMs;
      let socket = await this.#direct(port, signal);
      // A refused tunnel takes processor time from the workload that is starting, so it is tried seldom.
      if (!socket && waitedMs >= nextTunnelMs) {
        socket = await openTunnel(this.channel(), port, signal);
        nextTunnelMs = performance.now() - beganMs + LONGEST_RETRY_GAP_MS;
        if (!socket && nextTunnelMs > LISTEN_TIMEOUT_MS) throw new NothingListens();
      }
      if (socket) return socket;
      const gapMs = Math.min(SHORTEST_RETRY_GAP_MS + waitedMs / 50, LONGEST_RETRY_GAP_MS);
      await sleep(gapMs, undefined, { signal });
    }
  }

  async #direct(port: number, signal: AbortSignal): Promise<Duplex | undefined> {
    if (!this.address) return undefined;
    const options = { noDelay: true, keepAlive: true, keepAliveInitialDelay: KEEPALIVE_DELAY_MS };
    const socket = connect({ host: this.address, port, ...options });
    this.#directSockets.add(socket.once("close", () => this.#directSockets.delete(socket)));
    return opened(socket, "connect", signal).catch((error) =>
      hasErrno(error, "ECONNREFUSED") ? undefined : Promise.reject(error),
    );
  }
}
