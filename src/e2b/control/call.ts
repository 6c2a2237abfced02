import type { z } from "zod";
import type { Adapter } from "../adapter.js";
import type { Exchange } from "../http.js";
import type { Ticket } from "../tickets.js";

export interface Call extends Exchange {
  /** It acts with the rights of `key`. */
  adapter: Adapter;
  key: string;
  /** Set if the request has this in place of a key. */
  ticket?: Ticket;
  /** What stands for ID and PART in the route. */
  id: string;
  part: string;
  body<T>(schema: z.ZodType<T>): Promise<T>;
  query<T>(schema: z.ZodType<T>): T;
}

/** The status is 200 by default, or 204 without a body. A route that has answered by itself gives nothing. */
export type Reply = { status?: number; body?: unknown; nextToken?: string } | undefined;

export type Routes = Record<string, (call: Call) => Promise<Reply>>;
