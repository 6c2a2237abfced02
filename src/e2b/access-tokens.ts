import { createHash, createHmac, timingSafeEqual } from "node:crypto";
import { DEFAULT_PROJECT, tokenSubject } from "../core/projects.js";

const LISTING_LIFE_MS = 2000;

export type TokenOf = (sandboxId: string) => string;

/**
 * A token opens the commands and files of one sandbox, and is derived, not stored. Clients have `apiKey`,
 * which opens only the default project, so the tokens of other projects come from `secret`.
 */
export function accessTokens(
  apiKey: string,
  secret: string,
  projectOf: (id: string) => string | undefined,
): TokenOf {
  return (id) => {
    const project = projectOf(id) ?? DEFAULT_PROJECT;
    return createHmac("sha256", project === DEFAULT_PROJECT ? apiKey : secret)
      .update(tokenSubject(id.toLowerCase(), project))
      .digest("hex");
  };
}

export class AccessTokens {
  /** Anybody may send a signed URL, so checking one must not cost a listing of the sandboxes. */
  #cache: Promise<{ id: string; token: string }[]> | undefined;
  #listedMs = 0;

  constructor(
    readonly of: TokenOf,
    private readonly listSandboxIds: () => Promise<string[]>,
  ) {}

  /** Call this when there is a new sandbox. */
  clearCache(): void {
    this.#cache = undefined;
  }

  /** The id of the sandbox whose token gives this SHA-256 when it is put between the two texts. */
  async findSigner(hash: Buffer, before: string, after: string): Promise<string | undefined> {
    // In a fleet, another node may have made a sandbox since.
    if (Date.now() - this.#listedMs > LISTING_LIFE_MS) this.clearCache();
    if (!this.#cache) this.#listedMs = Date.now();
    this.#cache ??= this.listSandboxIds().then(
      (ids) => ids.map((id) => ({ id, token: this.of(id) })),
      (caught) => {
        this.clearCache();
        throw caught;
      },
    );
    // A path may be long, so it is hashed only once.
    const start = createHash("sha256").update(before);
    const hashWith = (token: string) => start.copy().update(`${token}${after}`).digest();
    return (await this.#cache).find(({ token }) => timingSafeEqual(hashWith(token), hash))?.id;
  }
}
