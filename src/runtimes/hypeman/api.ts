import { createReadStream } from "node:fs";
import { stat } from "node:fs/promises";
import { z } from "zod";
import { withDeadline } from "../../core/deadline.js";
import { BaristaError } from "../../core/errors.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { type Answer, describeFailure, exchange } from "./exchange.js";
import type { Settings } from "./settings.js";

const READ_TIMEOUT_MS = 15_000;
/** A change may have to write out a VM's memory, or take in an image. */
const CHANGE_TIMEOUT_MS = 30 * 60_000;
/** What a proxy answers for a daemon that is down. */
const GATEWAY_FAILURES = [502, 503, 504];

const failureSchema = z.object({ code: z.string(), message: z.string() });

export interface Call {
  method?: "GET" | "POST" | "PUT" | "DELETE";
  query?: Record<string, string>;
  json?: object;
  /** The path of a file to send as the body. */
  file?: string;
  contentType?: string;
  signal?: AbortSignal;
}

/** An answer that is not a success. */
export class HttpError extends Error {
  constructor(
    message: string,
    readonly status: number,
    /** Empty if the answer is not in hypeman's own form. */
    readonly code: string,
  ) {
    super(message);
  }
}

export function hasStatus(error: unknown, ...statuses: number[]): error is HttpError {
  return error instanceof HttpError && statuses.includes(error.status);
}

/** Gives `undefined` if hypeman itself says that the object does not exist. */
export function ifPresent<T>(call: Promise<T>): Promise<T | undefined> {
  return call.catch((error) =>
    hasStatus(error, 404) && error.code ? undefined : Promise.reject(error),
  );
}

/** A path whose values stay single segments. */
export function path(parts: TemplateStringsArray, ...values: string[]): string {
  return String.raw(parts, ...values.map(encodeURIComponent));
}

/** Calls to the daemon. None is ever repeated, because a second create would make a second VM. */
export class Api {
  constructor(readonly settings: Settings) {}

  async read<T>(schema: z.ZodType<T>, route: string, call: Call = {}): Promise<T> {
    const parsed = schema.safeParse(parseJson((await this.send(route, call)).text));
    if (parsed.success) return parsed.data;
    const problem = z.prettifyError(parsed.error).replace(/\s+/g, " ");
    throw this.unavailable(`answers ${route} unlike hypeman (${problem}). Check HYPEMAN_BASE_URL.`);
  }

  async send(route: string, call: Call = {}): Promise<Omit<Answer, "status">> {
    const { status, text, headers } = await this.#exchange(route, call, this.settings.apiKey);
    if (status < 300) return { text, headers };
    // The built-in registry may refuse a token that the rest of the server takes.
    if (status === 401 && !route.startsWith("/v2/")) {
      throw this.unavailable("refuses the token. Renew HYPEMAN_API_KEY, and restart the node.");
    }
    if (GATEWAY_FAILURES.includes(status)) throw this.#down(`HTTP ${status}`);
    const { code = "", message = text.slice(0, 200).trim() } =
      failureSchema.safeParse(parseJson(text)).data ?? {};
    const request = `${call.method ?? "GET"} ${route}`;
    throw new HttpError(`hypeman answered ${request} with ${status}: ${message}.`, status, code);
  }

  /** What is already gone counts as deleted. */
  async delete(route: string, query?: Call["query"]): Promise<void> {
    await ifPresent(this.send(route, { method: "DELETE", query }));
  }

  async servesWithoutToken(route: string): Promise<boolean> {
    return (await this.#exchange(route, {})).status < 300;
  }

  unavailable(why: string): BaristaError {
    const message = `The server at ${this.settings.url} ${why}`;
    return new BaristaError(ErrorReason.SUBSTRATE_UNAVAILABLE, message);
  }

  #down(cause: string): BaristaError {
    return this.unavailable(`does not answer (${cause}). Start hypeman, and try again.`);
  }

  async #exchange(route: string, call: Call, token?: string) {
    const { method = "GET", json, file, signal = new AbortController().signal } = call;
    const url = new URL(this.settings.url + route);
    for (const pair of Object.entries(call.query ?? {})) url.searchParams.append(...pair);
    const headers = {
      ...(token && { authorization: `Bearer ${token}` }),
      ...((json || file) && { "content-type": call.contentType ?? "application/json" }),
      ...(file && { "content-length": String((await stat(file)).size) }),
    };
    const timeoutMs = method === "GET" ? READ_TIMEOUT_MS : CHANGE_TIMEOUT_MS;
    try {
      return await withDeadline(timeoutMs, signal, (signal) => {
        const body = file ? createReadStream(file, { signal }) : JSON.stringify(json);
        return exchange(url, { method, headers, signal }, body);
      });
    } catch (error) {
      signal.throwIfAborted();
      throw this.#down(describeFailure(error));
    }
  }
}

function parseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}
