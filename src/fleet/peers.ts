// The links between nodes. All have one certificate, which each end requires of the other.
import type { Socket } from "node:net";
import { connect, createServer, type TLSSocket } from "node:tls";
import { toBinary } from "@bufbuild/protobuf";
import { type Client, createClient, type Transport } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { parseAddress } from "../core/address.js";
import { withDeadline } from "../core/deadline.js";
import { BaristaError, messageOf } from "../core/errors.js";
import { KEEP_ALIVE_MS } from "../core/http2.js";
import { mutualTls } from "../core/mutual-tls.js";
import { opened } from "../core/opened.js";
import { CALLER_HEADER, HOPS_HEADER } from "../core/peer-headers.js";
import { Peer as PeerService } from "../gen/barista/fleet/v1/fleet_pb.js";
import { type Caller, CallerSchema } from "../gen/barista/journal/v1/journal_pb.js";
import { ErrorReason, type Member, NodeAgent } from "../gen/barista/node/v1alpha1/node_pb.js";
import { administrator } from "../projects/callers.js";
import { Link } from "./link.js";
import { addressOf, nodeIdOf } from "./members.js";

const DIAL_TIMEOUT_MS = 3000;

/** What a connection carries: Contract A, or requests for the gateway in either version of HTTP. */
export type Protocol = "h2" | "gateway-1" | "gateway-2";

/** Nothing has been sent, so the request may be tried again. */
export class Unreachable extends BaristaError {
  constructor(member: Member, cause: unknown) {
    const message = `The node ${nodeIdOf(member)} at ${addressOf(member)} does not answer (${messageOf(cause)}). "barista nodes" shows whether it is lost.`;
    super(ErrorReason.FLEET_UNAVAILABLE, message);
  }
}

export interface Peer {
  member: Member;
  /** Contract A, once the connection is there. */
  api(): Promise<Client<typeof NodeAgent>>;
  fleet: Client<typeof PeerService>;
  dial(protocol: Protocol): Promise<TLSSocket>;
}

/** Has a peer act for the caller. `hops` counts the nodes that have passed the request on. */
export function headersFor(
  caller: Caller = administrator("token"),
  hops = 1,
): Record<string, string> {
  return {
    [CALLER_HEADER]: Buffer.from(toBinary(CallerSchema, caller)).toString("base64"),
    [HOPS_HEADER]: String(hops),
  };
}

export class Peers {
  readonly #tls;
  readonly #links = new Map<string, { link: Link; transport: Transport }>();

  /** `identity` is a certificate and its key, as one PEM text. */
  constructor(identity: string) {
    this.#tls = mutualTls({ key: identity, certificate: identity, authority: identity });
  }

  to(member: Member): Peer {
    const address = addressOf(member);
    const begin = (protocol: Protocol) =>
      connect({
        ...parseAddress(address),
        ...this.#tls,
        ALPNProtocols: [protocol],
        checkServerIdentity: () => undefined,
      })
        .setNoDelay()
        .setKeepAlive(true, KEEP_ALIVE_MS);
    const dial = (protocol: Protocol) =>
      withDeadline(DIAL_TIMEOUT_MS, new AbortController().signal, (deadline) =>
        opened(begin(protocol), "secureConnect", deadline),
      );
    const unreachable = (error: Error) =>
      Promise.reject(new Unreachable(member, error.cause ?? error));
    const { link, transport } = this.#links.get(address) ?? linkOver(() => dial("h2"));
    this.#links.set(address, { link, transport });
    return {
      member,
      fleet: createClient(PeerService, transport),
      dial: (protocol) => dial(protocol).catch(unreachable),
      api: () => link.open().then(() => createClient(NodeAgent, transport), unreachable),
    };
  }

  /** Gives each connection of a peer to the server of its protocol. */
  acceptor(servers: Partial<Record<Protocol, (socket: Socket) => void>>): (socket: Socket) => void {
    const options = {
      ...this.#tls,
      requestCert: true,
      ALPNProtocols: Object.keys(servers),
      handshakeTimeout: 20_000,
    };
    const server = createServer(options, (socket) => {
      const accept = servers[socket.alpnProtocol as Protocol];
      if (accept) accept(socket);
      else socket.destroy();
    }).on("tlsClientError", (_, socket) => socket.destroy());
    return (socket) => server.emit("connection", socket);
  }
}

function linkOver(dial: () => Promise<Socket>) {
  const link = new Link(dial);
  const options = { baseUrl: link.authority, sessionManager: link, acceptCompression: [] };
  return { link, transport: createGrpcTransport(options) };
}
