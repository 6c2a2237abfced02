import { z } from "zod";
import type { Api } from "./api.js";

const NODE_TAG = "barista.node_id";
export const INSTANCE_TAG = "barista.instance_id";

export type Tags = Record<string, string>;

export const taggedSchema = z.object({
  id: z.string(),
  tags: z
    .record(z.string(), z.string())
    .nullish()
    .transform((tags) => tags ?? {}),
});

/** Several nodes may share a daemon. Tags alone say whose an object is, since names may repeat. */
export class Owner {
  constructor(
    readonly api: Api,
    private readonly nodeId: string,
  ) {}

  /** It holds the whole node id, because the ids of nodes made in the same second begin alike. */
  name(suffix: string): string {
    return `barista-${this.nodeId}-${suffix}`.toLowerCase();
  }

  tags(more: Tags = {}): Tags {
    return { [NODE_TAG]: this.nodeId, ...more };
  }

  /** The tags in the one form of a query that the daemon heeds. */
  query(more?: Tags): Record<string, string> {
    return Object.fromEntries(
      Object.entries(this.tags(more)).map(([name, value]) => [`tags[${name}]`, value]),
    );
  }

  /** This node's objects with these tags. A daemon that does not know a filter lists everyone's. */
  async list<T extends { tags: Tags }>(schema: z.ZodType<T>, route: string, more?: Tags) {
    const listed = await this.api.read(z.array(schema), route, { query: this.query(more) });
    const wanted = Object.entries(this.tags(more));
    return listed.filter(({ tags }) => wanted.every(([name, value]) => tags[name] === value));
  }
}
