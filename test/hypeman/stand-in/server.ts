import { once } from "node:events";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { text } from "node:stream/consumers";
import { messageOf } from "../../../src/core/errors.js";
import { ApiError, badRequest, dispatch, internalError, type Reply, type Routes } from "./route.js";

export interface LoggedRequest {
  method: string;
  /** As it was sent, still percent-encoded, and without the query. */
  path: string;
  query: Record<string, string>;
  /** Undefined unless the request had a JSON body. */
  body: unknown;
}

/** The daemon's HTTP side, which can go away and return on the same port. */
export class Server {
  readonly requests: LoggedRequest[] = [];
  port = 0;
  readonly #underWay = new Set<Promise<void>>();
  readonly #http = createServer({ keepAliveTimeout: 0 }, (request, response) => {
    const serving = this.#serve(request, response).finally(() => this.#underWay.delete(serving));
    this.#underWay.add(serving);
  });

  constructor(
    private readonly routes: Routes,
    private readonly admits: (authorization: string | undefined) => boolean,
    private readonly isLastCall: (path: string) => boolean,
  ) {}

  async listen(): Promise<void> {
    if (this.#http.listening) return;
    await once(this.#http.listen(this.port, "127.0.0.1"), "listening");
    this.port = (this.#http.address() as AddressInfo).port;
  }

  /** Cuts every connection. What the calls had begun is still carried out. */
  async stop(): Promise<void> {
    if (!this.#http.listening) return;
    this.#http.close().closeAllConnections();
    await once(this.#http, "close");
  }

  async idle(): Promise<void> {
    await Promise.all(this.#underWay);
  }

  async #serve(request: IncomingMessage, response: ServerResponse): Promise<void> {
    const { status, body, headers } = await this.#answer(request).catch(toReply);
    if (this.isLastCall(request.url ?? "")) return this.stop();
    const type = body === undefined ? {} : { "content-type": "application/json" };
    response.writeHead(status, { ...type, ...headers }).end(JSON.stringify(body));
    request.resume();
  }

  async #answer(request: IncomingMessage): Promise<Reply> {
    const { method = "", url = "", headers } = request;
    const { pathname: path, searchParams: query } = new URL(url, "http://localhost");
    const logged: LoggedRequest = {
      method,
      path,
      query: Object.fromEntries(query),
      body: undefined,
    };
    this.requests.push(logged);
    if (headers["content-type"]?.startsWith("application/json")) {
      logged.body = parseBody(await text(request));
    }
    if (path !== "/health" && !this.admits(headers.authorization))
      return refusal(path, headers.host);
    return dispatch(this.routes, path, { request, query, body: logged.body });
  }
}

function parseBody(body: string): unknown {
  try {
    return body ? JSON.parse(body) : undefined;
  } catch {
    throw badRequest("the body is not JSON");
  }
}

function refusal(path: string, host = ""): Reply {
  if (!path.startsWith("/v2/")) throw new ApiError(401, "Unauthorized", "the token is not valid");
  return {
    status: 401,
    // A registry client sends its token only after such a challenge.
    headers: { "www-authenticate": `Bearer realm="http://${host}/v2/token",service="hypeman"` },
    body: { errors: [{ code: "UNAUTHORIZED", message: "the token is not valid" }] },
  };
}

function toReply(error: unknown): Reply {
  const { status, code, message } =
    error instanceof ApiError ? error : internalError(messageOf(error));
  return { status, body: { code, message } };
}
