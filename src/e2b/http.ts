import type { IncomingMessage, ServerResponse } from "node:http";
import { Code } from "@connectrpc/connect";
import { fromConnectError } from "../core/wire-errors.js";

export interface Exchange {
  request: IncomingMessage;
  response: ServerResponse;
  url: URL;
  /** Aborts when the answer has been sent, or the client has left. */
  signal: AbortSignal;
}

export function header({ headers }: IncomingMessage, name: string): string {
  return String(headers[name] ?? "");
}

/** An answer that has begun already is broken off instead, so that it is not taken for whole. */
export function sendJson({ request, response }: Exchange, status: number, body?: unknown): void {
  if (response.headersSent) return void response.destroy();
  // Many clients read no answer until they have sent their whole body.
  request.unpipe().resume();
  const headers = { "content-type": "application/json", "x-content-type-options": "nosniff" };
  response.writeHead(status, body === undefined ? {} : headers).end(JSON.stringify(body));
}

/** A failed precondition is not 409, which the SDKs take for "paused already". */
const STATUSES = {
  [Code.InvalidArgument]: 400,
  [Code.FailedPrecondition]: 400,
  [Code.Unauthenticated]: 401,
  [Code.PermissionDenied]: 403,
  [Code.NotFound]: 404,
  [Code.AlreadyExists]: 409,
  [Code.ResourceExhausted]: 429,
  [Code.Unimplemented]: 501,
  [Code.Unavailable]: 503,
};

/** The body of every error outside the Connect protocol. Its `code` is the HTTP status. */
export function errorBody(caught: unknown, overrides: Partial<Record<Code, number>> = {}) {
  const { code, message } = fromConnectError(caught);
  return { code: { ...STATUSES, ...overrides }[code] ?? 500, message };
}
