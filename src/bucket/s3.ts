// The few calls of S3 that a bucket needs. None is conditional, since many servers get those wrong.
import { createHash } from "node:crypto";
import http from "node:http";
import https from "node:https";
import { setTimeout } from "node:timers/promises";
import { AwsV4Signer } from "aws4fetch";
import { noteChunk } from "../core/bulk-heap.js";
import { withDeadline } from "../core/deadline.js";
import { BaristaError, invalid, messageOf } from "../core/errors.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";

const REQUEST_TIMEOUT_MS = 60_000;
const RETRY_GAPS_MS = [100, 500];

export interface Objects {
  put(name: string, body: Uint8Array, signal: AbortSignal): Promise<void>;
  /** It gives nothing if there is no such object. */
  get(name: string, signal: AbortSignal): Promise<Uint8Array | undefined>;
  delete(name: string, signal: AbortSignal): Promise<void>;
  /** The names that begin so, in order. */
  list(prefix: string, signal: AbortSignal): AsyncIterable<string>;
}

export class S3 implements Objects {
  /** As `s3://BUCKET/PREFIX`. */
  readonly url: string;
  pageSize = 1000;
  readonly #base: string;
  readonly #prefix: string;
  readonly #signing;

  constructor(given: string, env: NodeJS.ProcessEnv) {
    const [, bucket, path = ""] =
      /^s3:\/\/([a-z\d][a-z\d.-]{2,62})((?:\/+\w[\w.=-]*)*)\/*$/i.exec(given.trim()) ?? [];
    if (!bucket)
      throw invalid(
        `--store is "${given}". Give s3://BUCKET or s3://BUCKET/PREFIX, in letters, digits, dots and dashes.`,
      );
    const variable = (name: string) => env[`AWS_${name}`]?.trim() || undefined;
    const [accessKeyId, secretAccessKey] = ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY"].map(variable);
    if (!accessKeyId || !secretAccessKey)
      throw invalid("--store needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Set both.");
    const region = variable("REGION") ?? variable("DEFAULT_REGION") ?? "us-east-1";
    const endpoint =
      variable("ENDPOINT_URL_S3") ??
      variable("ENDPOINT_URL") ??
      `https://s3.${region}.amazonaws.com`;
    if (!/^https?:\/\/[^@]+$/i.test(endpoint) || !URL.canParse(endpoint))
      throw invalid("AWS_ENDPOINT_URL is not a URL such as https://s3.example.com:9000.");
    const folders = path.split("/").filter(Boolean);
    this.url = ["s3:/", bucket.toLowerCase(), ...folders].join("/");
    this.#base = `${endpoint.replace(/\/+$/, "")}/${bucket.toLowerCase()}`;
    this.#prefix = folders.map((it) => `${it}/`).join("");
    const sessionToken = variable("SESSION_TOKEN");
    this.#signing = {
      accessKeyId,
      secretAccessKey,
      sessionToken,
      region,
      service: "s3",
      cache: new Map(),
    };
  }

  async put(name: string, body: Uint8Array, signal: AbortSignal): Promise<void> {
    await this.#send("PUT", `/${this.#prefix}${name}`, signal, body);
  }

  get(name: string, signal: AbortSignal): Promise<Uint8Array | undefined> {
    return this.#send("GET", `/${this.#prefix}${name}`, signal);
  }

  async delete(name: string, signal: AbortSignal): Promise<void> {
    await this.#send("DELETE", `/${this.#prefix}${name}`, signal);
  }

  async *list(prefix: string, signal: AbortSignal): AsyncGenerator<string> {
    const query = new URLSearchParams({
      "list-type": "2",
      "max-keys": String(this.pageSize),
      prefix: this.#prefix + prefix,
    });
    for (let isTruncated = true; isTruncated; ) {
      const page = String(await this.#send("GET", `?${query}`, signal));
      const [end] = textsOf("IsTruncated", page);
      if (!end) throw this.#unavailable("its answer is no listing");
      isTruncated = end === "true";
      for (const key of textsOf("Key", page)) yield key.slice(this.#prefix.length);
      query.set("continuation-token", textsOf("NextContinuationToken", page)[0] ?? "");
    }
  }

  async #send(method: string, path: string, signal: AbortSignal, body?: Uint8Array) {
    // The server then refuses a body that has changed on its way.
    const headers = {
      "x-amz-content-sha256": createHash("sha256")
        .update(body ?? "")
        .digest("hex"),
    };
    for (let tries = 0; ; tries++) {
      const signed = await new AwsV4Signer({
        ...this.#signing,
        method,
        headers,
        url: this.#base + path,
      }).sign();
      const request = { method, headers: Object.fromEntries(signed.headers) };
      const { status, answer } = await withDeadline(REQUEST_TIMEOUT_MS, signal, (signal) =>
        exchange(signed.url, { ...request, signal }, body),
      ).catch((error) => ({ status: 0, answer: Buffer.from(messageOf(error.cause ?? error)) }));
      signal.throwIfAborted();
      if (status >= 200 && status < 300) return answer;
      const [code] = textsOf("Code", String(answer));
      if (code === "NoSuchKey" && method !== "PUT") return undefined;
      const gapMs = (status === 0 || status === 429 || status >= 500) && RETRY_GAPS_MS[tries];
      if (!gapMs)
        throw this.#unavailable(
          status ? `it answers ${status} ${code ?? ""}`.trim() : String(answer),
        );
      await setTimeout(gapMs, undefined, { signal });
    }
  }

  #unavailable(why: string): BaristaError {
    const message = `The bucket ${this.url} cannot be used: ${why}. Check its server, that it exists, and the AWS_ variables.`;
    return new BaristaError(ErrorReason.OBJECT_STORE_UNAVAILABLE, message);
  }
}

/** `fetch` would copy each body several times more. */
async function exchange(url: URL, options: http.RequestOptions, body?: Uint8Array) {
  const { request } = url.protocol === "https:" ? https : http;
  const response = await new Promise<http.IncomingMessage>((resolve, reject) =>
    request(url, options, resolve).on("error", reject).end(body),
  );
  const answer = Buffer.concat(await response.toArray());
  noteChunk(body ?? answer);
  return { status: response.statusCode ?? 0, answer };
}

/** No name or token that is read here has a character that XML escapes. */
function textsOf(element: string, xml: string): string[] {
  return Array.from(xml.matchAll(new RegExp(`<${element}>([^<]*)<`, "g")), ([, text = ""]) => text);
}
