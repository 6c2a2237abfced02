// What E2B calls NAME:TAG is one of the node's templates. A build's tags are templates of one snapshot.
import { createHash } from "node:crypto";
import type { Connection } from "../../client/connection.js";
import { invalid } from "../../core/errors.js";
import { isUlid } from "../../core/ids.js";
import type { Template } from "../../gen/barista/node/v1alpha1/node_pb.js";

export const DEFAULT_TAG = "default";
export const BUILD_LABELS = { name: "e2b.name", tag: "e2b.tag", build: "e2b.build" };

type Client = { node: Connection["rpc"] };

/** A team's name may come before it. */
export function splitName(typed: string): { name: string; tag?: string } | undefined {
  const [, name, tag] =
    /^(?:[\w-]+\/)?([\w-]{1,100})(?::([\w.-]{1,100}))?$/.exec(typed.trim().toLowerCase()) ?? [];
  return name ? { name, tag } : undefined;
}

export function checkedName(typed: string) {
  const split = splitName(typed);
  if (split) return split;
  throw invalid(
    `"${typed.slice(0, 100)}" is no NAME or NAME:TAG. Use letters, digits, dashes and underscores.`,
  );
}

/** The node's name for it, which is the same if it can be. */
export function templateNameOf(name: string, tag = DEFAULT_TAG): string {
  if (tag === DEFAULT_TAG && /^[a-z\d]([a-z\d-]{0,61}[a-z\d])?$/.test(name)) return name;
  const hash = createHash("sha256").update(`${name}:${tag}`).digest("hex").slice(0, 8);
  return `${`${name}-${tag}`.replace(/[^a-z\d]+/g, "-").slice(0, 54)}-${hash}`.replace(/^-/, "");
}

export async function tagsOf({ node }: Client, name: string): Promise<Template[]> {
  const { templates } = await node.listTemplates({});
  return templates.filter(({ labels }) => labels[BUILD_LABELS.name] === name);
}

/** Finds a template by the node's name for it, or by NAME, NAME:TAG or NAME:BUILD. */
export async function findTemplate(client: Client, typed: string): Promise<Template | undefined> {
  const split = splitName(typed);
  if (!split) return undefined;
  const { name, tag } = split;
  if (tag && isUlid(tag))
    return (await tagsOf(client, name)).find(({ labels }) => labels[BUILD_LABELS.build] === tag);
  const [found] = (await client.node.listTemplates({ name: templateNameOf(name, tag) })).templates;
  // With a slash it may be an image's name, which only one of E2B's own builds hides.
  return typed.includes("/") && !found?.labels[BUILD_LABELS.name] ? undefined : found;
}
