import type { IncomingMessage } from "node:http";

export interface Call {
  request: IncomingMessage;
  query: URLSearchParams;
  /** Undefined unless the request has a JSON body. */
  body: unknown;
}

export interface Reply {
  status: number;
  body?: unknown;
  headers?: Record<string, string | number>;
}

/** Its further arguments are the decoded parts of the path. */
export type Handler = (call: Call, ...parts: string[]) => Reply | Promise<Reply>;

/** Handlers by `METHOD /path`, in which `*` stands for one segment and `**` for several. */
export type Routes = Record<string, Handler>;

export const NO_CONTENT: Reply = { status: 204 };

export function reply<Body>(body: Body, status = 200): Reply {
  return { status, body };
}

export class ApiError extends Error {
  constructor(
    readonly status: number,
    readonly code: string,
    message: string,
  ) {
    super(message);
  }
}

export const badRequest = (message: string, code = "bad_request") =>
  new ApiError(400, code, message);
export const notFound = (what: string) => new ApiError(404, "not_found", `${what} not found`);
export const internalError = (message: string) => new ApiError(500, "internal_error", message);

export async function dispatch(routes: Routes, path: string, call: Call): Promise<Reply> {
  let isKnownPath = false;
  for (const [route, handler] of Object.entries(routes)) {
    const [method, pattern = ""] = route.split(" ");
    const source = pattern.replace(/\*+/g, (stars) => (stars === "*" ? "([^/]+)" : "(.+)"));
    const parts = new RegExp(`^${source}$`).exec(path)?.slice(1);
    if (parts && method === call.request.method) return handler(call, ...parts.map(decode));
    isKnownPath ||= parts !== undefined;
  }
  if (isKnownPath) return { status: 405 };
  throw notFound("route");
}

function decode(part: string): string {
  try {
    return decodeURIComponent(part);
  } catch {
    throw badRequest(`${part} is not percent-encoded`);
  }
}
