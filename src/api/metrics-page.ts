import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import type { Http2ServerRequest, Http2ServerResponse } from "node:http2";
import type { Socket } from "node:net";
import type { Registry } from "prom-client";
import { messageOf } from "../core/errors.js";
import { sendText } from "../core/send-text.js";

const SILENCE_TIMEOUT_MS = 60_000;

export type Request = IncomingMessage | Http2ServerRequest;
export type Response = ServerResponse | Http2ServerResponse;

export function asksForMetrics({ url = "" }: Request): boolean {
  return url.split("?")[0] === "/metrics";
}

export async function sendMetrics(registry: Registry, request: Request, response: Response) {
  if (request.method !== "GET" && request.method !== "HEAD") {
    return sendText(response, 405, "Ask for /metrics with GET.\n", { allow: "GET, HEAD" });
  }
  await registry.metrics().then(
    (text) => sendText(response, 200, text, { "content-type": registry.contentType }),
    (error) => sendText(response, 500, `Cannot collect the metrics: ${messageOf(error)}.\n`),
  );
}

/** Serves the metrics and nothing else, over HTTP/1.1 and to anyone. */
export function scrapeHandler(registry: Registry): (socket: Socket) => void {
  const server = createServer((request, response) => {
    if (asksForMetrics(request)) void sendMetrics(registry, request, response);
    else sendText(response, 404, "This port serves only /metrics.\n");
  }).setTimeout(SILENCE_TIMEOUT_MS);
  return (socket) => server.emit("connection", socket);
}
