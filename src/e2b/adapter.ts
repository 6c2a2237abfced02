import type { Connection } from "../client/connection.js";
import type { Turns } from "../core/turns.js";
import type { Endpoints } from "../gateway/endpoints.js";
import type { Range } from "../network/range.js";
import type { AccessTokens } from "./access-tokens.js";
import type { Builds } from "./builds/builds.js";
import type { MetricsHistory } from "./metrics-history.js";
import type { Tickets } from "./tickets.js";

/** What the E2B adapter works with. What it keeps is only in memory, and a client can do without it. */
export interface Adapter {
  connection: Connection;
  /** The connection's calls. */
  node: Connection["rpc"];
  endpoints: Endpoints;
  tokens: AccessTokens;
  /** Orders the work of several steps on one sandbox, one snapshot name or one idempotency key. */
  turns: Turns;
  tickets: Tickets;
  builds: Builds;
  metrics: MetricsHistory;
  /** Whether all of a range is on the internet, and none of it behind the node's walls. */
  isPublic(range: Range): Promise<boolean>;
}

/** Gives a connection that acts as the key's holder, if the key is valid. */
export type SignIn = (key: string) => { connection: Connection; isReadOnly: boolean } | undefined;
