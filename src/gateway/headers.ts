import type { IncomingMessage, OutgoingHttpHeaders } from "node:http";

export const MAX_HEADER_BYTES = 64 << 10;

/** These concern one connection, and so stop at a proxy. */
const HOP_BY_HOP = ["connection", "keep-alive", "proxy-connection", "te", "trailer", "upgrade"];
/** These say where a request ends, so no Connection header may have them dropped. */
const FRAMING = ["content-length", "transfer-encoding"];

type Pair = [name: string, value: string];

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

function hopByHop({ headers }: IncomingMessage): string[] {
  const named = headers.connection?.toLowerCase().split(/\s*,\s*/) ?? [];
  return [...HOP_BY_HOP, ...named.filter((name) => !FRAMING.includes(name))];
}

export function forWorkload(request: IncomingMessage, isUpgrade: boolean): OutgoingHttpHeaders {
  const { headers, socket } = request;
  // The gateway has already answered an Expect header with 100 Continue.
  const dropped = [...hopByHop(request), "expect"];
  const passed = Object.entries(headers).filter(
    ([name, it]) => it !== undefined && !dropped.includes(name),
  );
  return {
    "x-forwarded-host": headers.host,
    "x-forwarded-proto": "encrypted" in socket ? "https" : "http",
    ...Object.fromEntries(lengthLast(passed)),
    "x-forwarded-for": [headers["x-forwarded-for"], socket.remoteAddress]
      .filter(Boolean)
      .join(", "),
    ...(isUpgrade && { connection: "Upgrade", upgrade: headers.upgrade }),
  };
}

export function forClient(answer: IncomingMessage): Pair[] {
  // Node.js frames the body anew, in a way that this client knows.
  const dropped = [...hopByHop(answer), "transfer-encoding"];
  return lengthLast(pairsOf(answer).filter(([name]) => !dropped.includes(name.toLowerCase())));
}

/** Node.js mangles a Content-Disposition beyond ASCII if it follows a Content-Length. */
function lengthLast<Header extends [string, unknown]>(headers: Header[]): Header[] {
  const rank = ([name]: Header) => Number(/^content-length$/i.test(name));
  return headers.toSorted((a, b) => rank(a) - rank(b));
}
