// Who is signed in. A session is a bearer token and never a cookie, which a browser would also send to the
// guests' pages on other ports, and with requests that other pages have forged.
import { createHmac, randomBytes } from "node:crypto";
import { fromBinary, toBinary } from "@bufbuild/protobuf";
import { LRUCache } from "lru-cache";
import { isSameSecret } from "../core/same-secret.js";
import { type Caller, CallerSchema } from "../gen/barista/journal/v1/journal_pb.js";
import { administrator } from "../projects/callers.js";
import type { Keys } from "../projects/keys.js";

const SESSION_LIFE_MS = 12 * 3_600_000;
const LINK_LIFE_MS = 5 * 60_000;

/** Values that a random code gives back once. */
export class OneTimeCodes<T extends object> {
  readonly #values: LRUCache<string, T>;

  constructor(lifeMs: number) {
    this.#values = new LRUCache({ max: 4096, ttl: lifeMs });
  }

  add(value: T): string {
    const code = randomBytes(24).toString("base64url");
    this.#values.set(code, value);
    return code;
  }

  take(code: string): T | undefined {
    const value = this.#values.get(code);
    this.#values.delete(code);
    return value;
  }
}

export class Sessions {
  readonly #links = new OneTimeCodes<{ token: string }>(LINK_LIFE_MS);

  constructor(
    private readonly keys: Pick<Keys, "callerWith" | "stampOf">,
    /** It also signs the sessions, so they outlast a restart and end when it is replaced. */
    private readonly nodeToken: string,
  ) {}

  linkCodeFor(caller: Caller): string {
    // A browser is not on the node's socket, and gets none of the host's paths.
    const own = caller.isAdmin
      ? administrator("console", caller.seesAll ? undefined : caller.project)
      : caller;
    return this.#links.add({ token: this.#tokenFor(own) });
  }

  /** Gives a session for a link's code, a key or the node's token. */
  signIn(secret: string): string | undefined {
    const caller = isSameSecret(secret, this.nodeToken)
      ? administrator("console")
      : this.keys.callerWith(secret);
    return caller ? this.#tokenFor(caller) : this.#links.take(secret)?.token;
  }

  callerWith(token: string): Caller | undefined {
    const [content = "", endMs = "", signature = ""] = token.split(".");
    try {
      const caller = fromBinary(CallerSchema, Buffer.from(content, "base64url"));
      return isSameSecret(signature, this.#sign(content, endMs, caller)) &&
        Number(endMs) > Date.now()
        ? caller
        : undefined;
    } catch {
      return undefined;
    }
  }

  #tokenFor(caller: Caller): string {
    const [content, endMs] = [
      Buffer.from(toBinary(CallerSchema, caller)).toString("base64url"),
      String(Date.now() + SESSION_LIFE_MS),
    ];
    return [content, endMs, this.#sign(content, endMs, caller)].join(".");
  }

  /** The stamp ends a key's sessions with the key. */
  #sign(content: string, endMs: string, caller: Caller): string {
    return createHmac("sha256", this.nodeToken)
      .update(["console", content, endMs, this.keys.stampOf(caller)].join())
      .digest("base64url");
  }
}
