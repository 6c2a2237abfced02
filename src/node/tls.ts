import { readFileSync } from "node:fs";
import type { Socket } from "node:net";
import { createServer } from "node:tls";
import { type Address, formatAddress, isLoopback, usesTls } from "../core/address.js";
import { invalid, messageOf } from "../core/errors.js";

const HANDSHAKE_TIMEOUT_MS = 20_000;

export interface TlsOptions {
  /** PEM files: the node's certificate with its chain, and its key. */
  tlsCert?: string;
  tlsKey?: string;
}

type Accept = (socket: Socket) => void;

/** What goes in front of a listener's handler. It refuses at once what could not be served safely. */
export function transportFor(
  address: Address,
  options: TlsOptions,
  protocols = ["h2", "http/1.1"],
): (accept: Accept) => Accept {
  const name = formatAddress(address);
  if (!usesTls(address)) {
    if ("path" in address || isLoopback(address.host)) return (accept) => accept;
    throw invalid(
      `${name} is beyond loopback, where the token would travel in the clear. Leave out http://.`,
    );
  }
  return tlsTransport(name, options, protocols);
}

export function tlsTransport(
  name: string,
  { tlsCert, tlsKey }: TlsOptions,
  protocols: string[],
): (accept: Accept) => Accept {
  if (!tlsCert || !tlsKey) {
    throw invalid(
      `${name} needs TLS, as all TCP beyond loopback does. Give --tls-cert and --tls-key, or listen on 127.0.0.1.`,
    );
  }
  try {
    const server = createServer({
      cert: readFileSync(tlsCert),
      key: readFileSync(tlsKey),
      ALPNProtocols: protocols,
      handshakeTimeout: HANDSHAKE_TIMEOUT_MS,
    }).on("tlsClientError", (_, socket) => socket.destroy());
    return (accept) => {
      server.on("secureConnection", accept);
      return (socket) => server.emit("connection", socket);
    };
  } catch (error) {
    throw invalid(
      `${tlsCert} and ${tlsKey} cannot be used (${messageOf(error)}). Give a PEM certificate, and its key without a passphrase.`,
    );
  }
}
