import { invalid } from "./errors.js";

export const DEFAULT_SOCKET = "/run/barista/node.sock";

/** Where a node listens: a unix socket, or a TCP port. */
export type Address = { path: string } | { host: string; port: number };

/** Linux cuts a longer socket path short without saying so. */
const MAX_SOCKET_PATH_BYTES = 107;

/** Reads `PATH`, `unix:PATH`, `HOST:PORT`, `[IPV6]:PORT` or `http://HOST:PORT`. */
export function parseAddress(text: string): Address {
  const trimmed = text.trim();
  const [, scheme = "", rest = trimmed] =
    /^(unix:(?:\/\/)?|[a-z][a-z\d+]*:\/\/)(.*)$/is.exec(trimmed) ?? [];
  if (/^unix:/i.test(scheme) || (!scheme && rest.includes("/"))) {
    if (rest && Buffer.byteLength(rest) <= MAX_SOCKET_PATH_BYTES) return { path: rest };
    throw invalid(
      `"${text}" cannot be a socket. Give a path of 1 to ${MAX_SOCKET_PATH_BYTES} bytes.`,
    );
  }
  const [, ipv6, name, port] = /^(?:\[([\da-f:.]+)\]|([\w.-]+)):(\d+)\/?$/i.exec(rest) ?? [];
  const host = ipv6 ?? name;
  if (host && Number(port) <= 65535 && /^(http:\/\/)?$/i.test(scheme)) {
    return { host, port: Number(port) };
  }
  throw invalid(
    `"${text}" is not an address. Give a socket path such as ${DEFAULT_SOCKET}, or HOST:PORT such as 127.0.0.1:7070.`,
  );
}

/** The text that `parseAddress` reads back as the same address. */
export function formatAddress(address: Address): string {
  if ("path" in address) return address.path.includes("/") ? address.path : `./${address.path}`;
  return `${address.host.includes(":") ? `[${address.host}]` : address.host}:${address.port}`;
}
