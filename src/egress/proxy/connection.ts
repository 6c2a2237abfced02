// One TCP connection of a guest's, from its first bytes to its end.
import type { Socket } from "node:net";
import { setTimeout } from "node:timers/promises";
import { type SecureContext, TLSSocket } from "node:tls";
import { messageOf } from "../../core/errors.js";
import { headOf } from "../../core/http-headers.js";
import { opened } from "../../core/opened.js";
import { Outcome } from "../../gen/barista/node/v1alpha1/network_pb.js";
import type { Dialler, Target } from "./dialler.js";
import type { Guest, OpenConnection } from "./guests.js";
import { type Opening, readOpening } from "./opening.js";
import { type Origin, OWN_ANSWER, serveRequests } from "./requests.js";
import { type Attempt, isAllowed, Refusal, type Route, routeOf } from "./route.js";
import { breakOff, splice } from "./splice.js";
import { swapIn } from "./swaps.js";

/** A client that says nothing for this long may be waiting for its server's greeting, as for MySQL. */
const GREETING_AFTER_MS = 200;
/** How long a client has to read why it was refused. */
const REFUSAL_TIMEOUT_MS = 10_000;
/** A fatal alert, "access denied". */
const TLS_REFUSAL = Buffer.from("15030300020231", "hex");
const NAMELESS: Opening = { protocol: "tcp", name: "" };

export interface ConnectionNeeds {
  dialler: Dialler;
  contextFor(name: string): Promise<SecureContext>;
}

export class Connection implements OpenConnection {
  readonly openedNs = process.hrtime.bigint();
  readonly #closed = new AbortController();
  /** Set once the connection leads somewhere. */
  #decided?: { attempt: Attempt; route: Route; target: Target };

  constructor(
    private readonly needs: ConnectionNeeds,
    private readonly guest: Guest,
    private readonly socket: Socket,
    private readonly dialled: Pick<Attempt, "address" | "port">,
  ) {
    socket.once("close", () => this.#closed.abort("closed"));
  }

  /** It never rejects: a failure is the answer. */
  async serve(): Promise<void> {
    const greeted = new AbortController();
    const reading = readOpening(this.socket, greeted.signal);
    let attempt = this.#attemptOf(NAMELESS);
    try {
      const greeter = await this.#awaitGreeting(reading);
      if (greeter) {
        greeted.abort();
        this.guest.note(whereOf(attempt), Outcome.REACHED);
        return await splice(this.socket, greeter);
      }
      attempt = this.#attemptOf(await reading);
      this.#closed.signal.throwIfAborted();
      await this.#join(attempt);
    } catch (error) {
      if (this.#closed.signal.aborted) return;
      this.guest.noteFailure(whereOf(attempt), error);
      this.#refuse(attempt, error);
    }
  }

  async review(): Promise<void> {
    const decided = this.#decided;
    if (!decided) return;
    try {
      const route = await this.#routeOf(decided.attempt);
      await this.needs.dialler.check(decided.target, this.guest.rules.network);
      // Whether its requests get secrets cannot change in mid-connection.
      if ((route === "decrypt") !== (decided.route === "decrypt")) this.end();
      // It was joined to an address that the guest chose, and may now reach only what the host finds.
      if (decided.route === "address" && route === "name")
        await this.#checkStillFound(decided.attempt);
    } catch (error) {
      this.guest.noteFailure(whereOf(decided.attempt), error);
      this.end();
    }
  }

  end(): void {
    breakOff(this.socket);
  }

  #attemptOf(opening: Opening): Attempt {
    return { ...opening, ...this.dialled, lookedUpAs: this.guest.nameOf(this.dialled.address) };
  }

  async #routeOf(attempt: Attempt): Promise<Route> {
    const { rules } = this.guest;
    return routeOf(
      rules,
      attempt,
      await this.needs.dialler.standingOf(attempt.address, rules.network),
    );
  }

  async #checkStillFound({ name, address, port }: Attempt): Promise<void> {
    const found = await this.needs.dialler.findByName(name, port, this.guest.rules.network);
    if (!found.addresses.includes(address))
      throw new Refusal(`${address} is not an address of ${name}.`);
  }

  /** The rules may change while a name is resolved, and a review then finds nothing decided yet. */
  async #decide(attempt: Attempt) {
    const { dialler } = this.needs;
    const { name, address, port } = attempt;
    for (;;) {
      const { rules } = this.guest;
      let route = await this.#routeOf(attempt);
      const target = await (route === "address"
        ? dialler.check({ name: "", addresses: [address], port }, rules.network)
        : dialler.findByName(name, port, rules.network));
      // Most upstream proxies carry plain HTTP only by its name, which must then pass the checks too.
      const isPlainByProxy = target.isProxied && attempt.protocol === "http" && name;
      if (route === "address" && isPlainByProxy && isAllowed(rules.network, name)) {
        route = "name";
        Object.assign(target, await dialler.findByName(name, port, rules.network));
      }
      if (rules !== this.guest.rules) continue;
      this.#decided = { attempt, route, target };
      return this.#decided;
    }
  }

  /**
   * Gives a connection to a server that has spoken before its client. A client may also just be slow, so
   * this goes on listening to both, and gives nothing as soon as the client speaks.
   */
  async #awaitGreeting(reading: Promise<Opening>): Promise<Socket | undefined> {
    const spoke = new AbortController();
    void reading.then(() => spoke.abort("spoke"));
    this.socket.once("data", () => spoke.abort("spoke"));
    const { signal } = spoke;
    let server: Socket | undefined;
    try {
      await setTimeout(GREETING_AFTER_MS, undefined, { signal });
      const { target } = await this.#decide(this.#attemptOf(NAMELESS));
      server = await this.needs.dialler.connect(target, signal);
      return await opened(server, "readable", signal);
    } catch (error) {
      this.#decided = undefined;
      // It may yet name a host that is allowed.
      if (!signal.aborted)
        await setTimeout(REFUSAL_TIMEOUT_MS, undefined, { signal }).catch(() => {});
      if (signal.aborted) return undefined;
      throw error;
    }
  }

  async #join(attempt: Attempt): Promise<void> {
    const { route, target } = await this.#decide(attempt);
    const { guest, socket } = this;
    const { signal } = this.#closed;
    if (route === "decrypt") return this.#decrypt(attempt, target);
    // Each of the connection's requests could name another site at the same address.
    if (attempt.protocol === "http" && route === "name") {
      guest.note(whereOf(attempt), Outcome.REACHED);
      return serveRequests(guest, socket, this.#plainOrigin(attempt, target), false);
    }
    const server = await this.needs.dialler.connect(target, signal);
    guest.note(whereOf(attempt), Outcome.REACHED);
    await splice(socket, server);
  }

  #plainOrigin(attempt: Attempt, target: Target): Origin {
    const { dialler } = this.needs;
    const { name } = attempt;
    const { host, port, headers: login } = dialler.upstreamRequest();
    const proxy = { name: "", addresses: [host], port, isProxied: false };
    return {
      name,
      connect: () => dialler.connect(target.isProxied ? proxy : target, this.#closed.signal),
      rewrite: (path, headers) => ({
        path: target.isProxied ? `http://${name}:${target.port}${path}` : path,
        headers: target.isProxied ? { ...headers, ...login } : headers,
        hide: (text) => text,
      }),
      onFailure: (error) => this.guest.noteFailure(whereOf(attempt), error),
    };
  }

  async #decrypt(attempt: Attempt, target: Target): Promise<void> {
    const { guest, needs } = this;
    const { name } = attempt;
    const { signal } = this.#closed;
    const secureContext = await needs.contextFor(name);
    signal.throwIfAborted();
    const secure = new TLSSocket(this.socket, {
      isServer: true,
      secureContext,
      ALPNProtocols: ["h2", "http/1.1"],
    });
    try {
      await opened(
        secure.on("error", () => {}),
        "secure",
        signal,
      );
    } catch {
      const advice =
        "Start the client after the instance has been given its secret, so that it trusts the node's authority.";
      return guest.note(
        whereOf(attempt),
        Outcome.FAILED,
        `The client broke off the TLS handshake. ${advice}`,
      );
    }
    guest.note(whereOf(attempt), Outcome.DECRYPTED);
    const origin: Origin = {
      name,
      connect: () => needs.dialler.connectTls(target, signal),
      // The rules are read for each request, so a new value is used at once.
      rewrite: (path, headers) => ({ path, ...swapIn(guest.rules, name, headers) }),
      onFailure: (error) => guest.noteFailure(whereOf(attempt), error),
    };
    // HTTP/2's server waits for this to be cleared, which only a TLS server of Node's would do.
    Object.assign(secure, { secureConnecting: false });
    serveRequests(guest, secure, origin, secure.alpnProtocol === "h2");
  }

  #refuse({ protocol }: Attempt, error: unknown): void {
    const { socket } = this;
    const isRefusal = error instanceof Refusal;
    if (protocol === "tcp" || (protocol === "tls" && !isRefusal)) return void this.end();
    socket.setTimeout(REFUSAL_TIMEOUT_MS, () => socket.destroy()).resume();
    if (protocol === "tls") return void socket.end(TLS_REFUSAL);
    const text = Buffer.from(`Barista: ${messageOf(error)}\n`);
    const headers = {
      "content-type": "text/plain",
      "content-length": `${text.length}`,
      connection: "close",
      ...OWN_ANSWER,
    };
    const status = isRefusal ? "403 Forbidden" : "502 Bad Gateway";
    socket.end(Buffer.concat([headOf(`HTTP/1.1 ${status}`, Object.entries(headers)), text]));
  }
}

function whereOf({ name, lookedUpAs, address, port, protocol }: Attempt) {
  return { name: name || lookedUpAs, address, port, protocol };
}
