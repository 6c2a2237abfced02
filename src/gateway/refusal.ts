import type { ServerResponse } from "node:http";
import { Http2ServerResponse } from "node:http2";
import { Code } from "@connectrpc/connect";
import { BaristaError, messageOf } from "../core/errors.js";
import { sendText } from "../core/send-text.js";

const GRPC_CODES: Record<number, Code> = {
  401: Code.Unauthenticated,
  403: Code.PermissionDenied,
  404: Code.NotFound,
  429: Code.ResourceExhausted,
};

export class Refusal extends Error {
  constructor(
    readonly status: number,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

/** Gives another API's status and JSON body for a refusal, if that has its own. */
export type Reword = (refusal: Refusal) => { code: number } | undefined;

/** An answer that has begun can only be broken off, so that the client does not take it for whole. */
export function refuse(response: ServerResponse, caught: unknown, reword?: Reword): void {
  const refusal = caught instanceof Refusal ? caught : refusalFor(caught);
  const own: unknown = response;
  if (own instanceof Http2ServerResponse) {
    if (own.stream.headersSent || own.stream.closed || own.stream.destroyed) {
      own.stream.destroy(new Error("The answer was cut short."));
      return;
    }
    for (const name of own.getHeaderNames()) own.removeHeader(name);
    if (/^application\/grpc(\+|$)/.test(own.req.headers["content-type"] ?? ""))
      return void refuseCall(own, refusal);
  } else if (response.headersSent || response.destroyed) {
    return void response.destroy();
  } else {
    // A failed attempt to send the workload's headers leaves its status message and length set.
    response.statusMessage = "";
  }
  const body = reword?.(refusal);
  const status = body?.code ?? refusal.status;
  const text = body ? JSON.stringify(body) : `${refusal.message}\n`;
  sendText(response, status, text, {
    // The header tells the gateway's own answers from the workload's.
    "barista-gateway": "refused",
    "x-content-type-options": "nosniff",
    "content-length": Buffer.byteLength(text),
    ...(body && { "content-type": "application/json" }),
    ...(status === 401 && { "www-authenticate": "Bearer" }),
  });
}

/** A gRPC client reads no body, so it gets the reason as the call's status. */
function refuseCall({ stream }: Http2ServerResponse, { status, message }: Refusal): void {
  const headers = {
    "barista-gateway": "refused",
    "content-type": "application/grpc",
    "grpc-status": GRPC_CODES[status] ?? Code.Unavailable,
    "grpc-message": encodeURIComponent(Buffer.from(message).toString()),
  };
  stream.respond(headers, { endStream: true });
}

function refusalFor(cause: unknown): Refusal {
  const status = BaristaError.from(cause).code === Code.NotFound ? 404 : 503;
  return new Refusal(status, messageOf(cause), { cause });
}
