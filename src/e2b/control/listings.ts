import { unescape as percentDecode } from "node:querystring";
import type { Instance, Template } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Adapter } from "../adapter.js";
import { allSandboxes, idOf, labelOf, metadataOf, stateOf } from "../sandbox.js";
import { infoOf, snapshotInfo, startOf } from "./replies.js";
import type { Page, SandboxQuery, SnapshotQuery } from "./requests.js";
import { isSnapshot } from "./templates.js";

export async function listSandboxes(adapter: Adapter, query: SandboxQuery) {
  const { state, template, startedAfter, order } = query;
  // The SDKs encode each key and value once more than the query itself needs.
  const pairs = Array.from(new URLSearchParams(query.metadata), (pair) => pair.map(percentDecode));
  const isWanted = (it: Instance) =>
    (!state || state.some((wanted) => wanted === stateOf(it))) &&
    (!template || labelOf(it, "template") === template) &&
    (!startedAfter || startOf(it) >= startedAfter) &&
    pairs.every(([key = "", value]) => metadataOf(it)[key] === value);
  const found = (await allSandboxes(adapter)).filter(isWanted);
  const { items, nextToken } = pageOf(
    order === "asc" ? found : found.reverse(),
    idOf,
    query,
    order,
  );
  return { body: items.map((it) => infoOf(adapter, it)), nextToken };
}

export async function listSnapshots({ node }: Adapter, query: SnapshotQuery) {
  const sandboxId = query.sandboxID?.toUpperCase();
  const snapshotIdOf = ({ snapshot }: Template) => snapshot?.snapshotId ?? "";
  const found = (await node.listTemplates({ name: query.name })).templates
    .filter((it) => isSnapshot(it) && (!sandboxId || it.snapshot?.instanceId === sandboxId))
    .sort((a, b) => (snapshotIdOf(a) > snapshotIdOf(b) ? -1 : 1));
  const { items, nextToken } = pageOf(found, snapshotIdOf, query, "desc");
  return { body: items.map(({ name }) => snapshotInfo(name)), nextToken };
}

/** A token is the last id of its page, so changes between pages neither repeat nor hide the rest. */
function pageOf<T>(
  sorted: T[],
  idOfItem: (item: T) => string,
  { limit, nextToken }: Page,
  order: SandboxQuery["order"],
) {
  const follows = (id: string) => !nextToken || (order === "asc" ? id > nextToken : id < nextToken);
  const rest = sorted.filter((it) => follows(idOfItem(it)));
  const last = rest.length > limit ? rest[limit - 1] : undefined;
  return { items: rest.slice(0, limit), nextToken: last && idOfItem(last) };
}
