// What the gateway and the egress proxy do alike to the messages that they pass on.
import type { IncomingMessage } from "node:http";

export const MAX_HEADER_BYTES = 64 << 10;

/** In an instance's own Host header, this stands for the port. */
export const PORT_MARK = "$" + "{PORT}";

/** These concern one connection, and so stop at a proxy. */
export const HOP_BY_HOP = [
  "connection",
  "keep-alive",
  "proxy-connection",
  "te",
  "trailer",
  "upgrade",
];
/** These say where a request ends, so no Connection header may have them dropped. */
export const FRAMING = ["content-length", "transfer-encoding"];

export type Pair = [name: string, value: string];

export function pairsOf({ rawHeaders }: IncomingMessage): Pair[] {
  return rawHeaders.flatMap((name, at): Pair[] =>
    at % 2 ? [] : [[name, rawHeaders[at + 1] ?? ""]],
  );
}

/** The first line and the headers of a message, as they travel. */
export function headOf(firstLine: string, pairs: Pair[]): Buffer {
  const lines = [firstLine, ...pairs.map((pair) => pair.join(": "))];
  return Buffer.from(`${lines.join("\r\n")}\r\n\r\n`, "latin1");
}

export function hasBody({ headers }: IncomingMessage): boolean {
  return "transfer-encoding" in headers || Number(headers["content-length"] ?? 0) > 0;
}

/** The headers of this message that stop at a proxy, with any others that are given. */
export function hopByHop(
  { headers }: Pick<IncomingMessage, "headers">,
  ...others: string[]
): Set<string> {
  const named = (headers.connection ?? "").split(",").map((it) => it.trim().toLowerCase());
  return new Set([...HOP_BY_HOP, ...others, ...named.filter((it) => !FRAMING.includes(it))]);
}

export function forClient(answer: IncomingMessage): Pair[] {
  // Node.js frames the body anew, in a way that this client knows.
  const dropped = hopByHop(answer, "transfer-encoding");
  return lengthLast(pairsOf(answer).filter(([name]) => !dropped.has(name.toLowerCase())));
}

/** Node.js mangles a Content-Disposition beyond ASCII if it follows a Content-Length. */
export function lengthLast<Header extends [string, unknown]>(headers: Header[]): Header[] {
  const rank = ([name]: Header) => Number(/^content-length$/i.test(name));
  return headers.toSorted((a, b) => rank(a) - rank(b));
}
