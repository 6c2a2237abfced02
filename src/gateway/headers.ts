import type { IncomingMessage, OutgoingHttpHeaders } from "node:http";
import { hopByHop, lengthLast } from "../core/http-headers.js";

interface Passed {
  request: IncomingMessage;
  isUpgrade: boolean;
  /** In place of the client's Host header. */
  host?: string;
}

export function forWorkload({ request, isUpgrade, host }: Passed): OutgoingHttpHeaders {
  const { headers, socket } = request;
  // The gateway has already answered an Expect header with 100 Continue.
  const dropped = hopByHop(request, "expect");
  const passed = Object.entries(headers).filter(
    ([name, it]) => it !== undefined && !dropped.has(name) && !name.startsWith(":"),
  );
  return {
    "x-forwarded-host": headers.host,
    "x-forwarded-proto": "encrypted" in socket ? "https" : "http",
    ...Object.fromEntries(lengthLast(passed)),
    ...(host && { host }),
    "x-forwarded-for": [headers["x-forwarded-for"], socket.remoteAddress]
      .filter(Boolean)
      .join(", "),
    ...(isUpgrade && { connection: "Upgrade", upgrade: headers.upgrade }),
  };
}
