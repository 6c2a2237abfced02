// Who is signed in. A session is a bearer token and never a cookie, which a browser would also send to the
// guests' pages on other ports, and with requests that other pages have forged.
import { randomBytes } from "node:crypto";
import { LRUCache } from "lru-cache";
import { isSameSecret } from "../core/same-secret.js";
import type { Caller } from "../gen/barista/journal/v1/journal_pb.js";
import { administrator } from "../projects/callers.js";
import type { Keys } from "../projects/keys.js";

const SESSION_LIFE_MS = 12 * 3_600_000;
const LINK_LIFE_MS = 5 * 60_000;

const newCode = () => randomBytes(24).toString("base64url");

/** Values that a random code gives back once. */
export class OneTimeCodes<T extends object> {
  readonly #values: LRUCache<string, T>;

  constructor(lifeMs: number) {
    this.#values = new LRUCache({ max: 4096, ttl: lifeMs });
  }

  add(value: T): string {
    const code = newCode();
    this.#values.set(code, value);
    return code;
  }

  take(code: string): T | undefined {
    const value = this.#values.get(code);
    this.#values.delete(code);
    return value;
  }
}

interface Session {
  caller: Caller;
  /** Ends a key's session with the key. */
  stamp: string;
}

/** They end with the node, since whoever takes its port meanwhile is sent the tokens of open pages. */
export class Sessions {
  readonly #links = new OneTimeCodes<Session>(LINK_LIFE_MS);
  readonly #open = new LRUCache<string, Session>({ max: 10_000, ttl: SESSION_LIFE_MS });

  constructor(
    private readonly keys: Pick<Keys, "callerWith" | "stampOf">,
    private readonly nodeToken: string,
  ) {}

  linkCodeFor(caller: Caller): string {
    // A browser is not on the node's socket, and gets none of the host's paths.
    const own = caller.isAdmin
      ? administrator("console", caller.seesAll ? undefined : caller.project)
      : caller;
    return this.#links.add(this.#sessionOf(own));
  }

  /** Gives a session's token for a link's code, a key or the node's token. */
  signIn(secret: string): string | undefined {
    const caller = isSameSecret(secret, this.nodeToken)
      ? administrator("console")
      : this.keys.callerWith(secret);
    const session = caller ? this.#sessionOf(caller) : this.#links.take(secret);
    if (!session) return undefined;
    const token = newCode();
    this.#open.set(token, session);
    return token;
  }

  signOut(token: string): void {
    this.#open.delete(token);
  }

  callerWith(token: string): Caller | undefined {
    const { caller, stamp } = this.#open.get(token) ?? {};
    return caller && this.keys.stampOf(caller) === stamp ? caller : undefined;
  }

  #sessionOf(caller: Caller): Session {
    return { caller, stamp: this.keys.stampOf(caller) };
  }
}
