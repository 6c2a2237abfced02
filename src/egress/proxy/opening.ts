// Finds the name in a connection's first bytes, which come from an untrusted guest.
import { Duplex, type Readable } from "node:stream";
import { createSecureContext, TLSSocket } from "node:tls";
import { MAX_HEADER_BYTES } from "../../core/http-headers.js";
import { hostName } from "../../network/domains.js";

const TLS_HANDSHAKE = 0x16;
/** Each piece has all the earlier ones looked at again. */
const MAX_PIECES = 256;
const HTTP_START = /^[A-Z-]{1,20} /;
const REQUEST_LINE_END = / HTTP\/1\.[01]\r?$/;
const NO_CERTIFICATE = createSecureContext({ minVersion: "TLSv1" });

export interface Opening {
  protocol: "tls" | "http" | "tcp";
  /** Empty if it names no host, or an address. */
  name: string;
}

/** It puts what it has read back, and leaves the stream paused. It gives up when that ends, or at the signal. */
export function readOpening(guest: Readable, signal: AbortSignal): Promise<Opening> {
  return new Promise((resolve) => {
    const pieces: Buffer[] = [];
    let bytes = 0;
    let hello: Duplex | undefined;
    let protocol: Opening["protocol"] = "tcp";

    function finish(name = ""): void {
      if (!guest.listeners("data").includes(onData)) return;
      guest.off("data", onData).off("end", finish).off("close", onClose).pause();
      hello?.destroy();
      if (bytes > 0 && !guest.readableEnded) guest.unshift(Buffer.concat(pieces));
      resolve({ protocol, name: hostName(name) });
    }
    const onClose = () => finish();

    function onData(piece: Buffer): void {
      pieces.push(piece);
      bytes += piece.length;
      if (pieces.length === 1 && piece[0] === TLS_HANDSHAKE) {
        protocol = "tls";
        hello = helloReader(finish);
      }
      if (hello) {
        hello.push(piece);
      } else {
        const head = Buffer.concat(pieces).toString("latin1", 0, MAX_HEADER_BYTES);
        const found = hostIn(head);
        protocol = found === "not http" ? "tcp" : "http";
        if (found !== "unfinished") finish(found === "not http" ? "" : found.host);
      }
      if (bytes > 2 * MAX_HEADER_BYTES || pieces.length >= MAX_PIECES) finish();
    }
    guest.on("data", onData).on("end", finish).on("close", onClose);
    signal.addEventListener("abort", onClose);
  });
}

/** OpenSSL reads the ClientHello, however it is cut into records. The handshake goes no further. */
function helloReader(onName: (name?: string) => void): Duplex {
  const wire = new Duplex({ read() {}, write: (_chunk, _encoding, done) => done() });
  const tls = new TLSSocket(wire as TLSSocket, {
    isServer: true,
    secureContext: NO_CERTIFICATE,
    // OpenSSL is still at work on the connection, which must not be freed under it.
    SNICallback: (name) => setImmediate(onName, name),
  });
  tls.on("error", () => {}).once("close", () => onName());
  return wire.on("error", () => {}).once("close", () => tls.destroy());
}

function hostIn(head: string): { host: string } | "not http" | "unfinished" {
  if (!HTTP_START.test(head)) return "not http";
  const [requestLine = "", ...lines] = head.split("\n");
  if (lines.length > 0 && !REQUEST_LINE_END.test(requestLine)) return "not http";
  // What follows the last line end is no line yet.
  for (const line of lines.slice(0, -1)) {
    if (line.trim() === "") return { host: "" };
    if (/^host:/i.test(line)) return { host: withoutPort(line.slice("host:".length).trim()) };
  }
  return head.length < MAX_HEADER_BYTES ? "unfinished" : { host: "" };
}

export function withoutPort(authority: string): string {
  return authority.replace(/:\d{1,5}$/, "");
}
