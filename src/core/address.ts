import { invalid } from "./errors.js";

export const DEFAULT_SOCKET = "/run/barista/node.sock";

/** Where a node listens: a unix socket, or a TCP port. */
export type Address = { path: string } | { host: string; port: number; scheme?: "http" | "https" };

/** Linux cuts a longer socket path short without saying so. */
const MAX_SOCKET_PATH_BYTES = 107;

/** Reads `PATH`, `unix:PATH`, `HOST:PORT`, `[IPV6]:PORT` or either of those after `http://` or `https://`. */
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
  if (host && Number(port) <= 65535 && /^(https?:\/\/)?$/i.test(scheme)) {
    const named = scheme && { scheme: /s/i.test(scheme) ? ("https" as const) : ("http" as const) };
    return { host, port: Number(port), ...named };
  }
  throw invalid(
    `"${text}" is not an address. Give a socket path such as ${DEFAULT_SOCKET}, or HOST:PORT such as 127.0.0.1:7070.`,
  );
}

/** The text that `parseAddress` reads back as the same address. */
export function formatAddress(address: Address): string {
  if ("path" in address) return address.path.includes("/") ? address.path : `./${address.path}`;
  const { scheme, host, port } = address;
  return `${scheme ? `${scheme}://` : ""}${host.includes(":") ? `[${host}]` : host}:${port}`;
}

export function isLoopback(host: string): boolean {
  return /^(localhost|::1|127(\.\d+){3})$/i.test(host);
}

/** Without a scheme, TCP beyond loopback is TLS, so that no token travels in the clear by oversight. */
export function usesTls(address: Address): boolean {
  if ("path" in address) return false;
  return address.scheme ? address.scheme === "https" : !isLoopback(address.host);
}
