import type { Connection } from "../client/connection.js";
import type { Turns } from "../core/turns.js";
import type { Endpoints } from "../gateway/endpoints.js";
import type { AccessTokens } from "./access-tokens.js";

/** What the E2B adapter works with. It stores nothing of its own. */
export interface Adapter {
  connection: Connection;
  /** The connection's calls. */
  node: Connection["rpc"];
  endpoints: Endpoints;
  tokens: AccessTokens;
  /** Orders the work of several steps on one sandbox, one snapshot name or one idempotency key. */
  turns: Turns;
}

/** Gives a connection that acts as the key's holder, if the key is valid. */
export type SignIn = (key: string) => { connection: Connection; isReadOnly: boolean } | undefined;
