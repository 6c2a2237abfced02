import type { MessageInitShape } from "@bufbuild/protobuf";
import type {
  Instance,
  ListInstancesRequestSchema,
  Snapshot,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { CallOptions, Connection } from "./connection.js";

/** Small enough that a page of large specs still fits in one reply. */
const PAGE_SIZE = 100;

/** Every instance that matches, in the order of their ids. */
export async function listInstances(
  { rpc }: Connection,
  filter: Pick<MessageInitShape<typeof ListInstancesRequestSchema>, "states" | "labelSelector">,
  { signal, pageSize = PAGE_SIZE }: CallOptions & { pageSize?: number } = {},
): Promise<Instance[]> {
  const pages = await allPages((page) =>
    rpc.listInstances({ ...filter, ...page, pageSize }, { signal }),
  );
  return pages.flatMap(({ instances }) => instances);
}

/** The snapshots of one instance, or of all, the oldest first. */
export async function listSnapshots(
  { rpc }: Connection,
  instanceId: string | undefined,
  { signal }: CallOptions = {},
): Promise<Snapshot[]> {
  const pages = await allPages((page) => rpc.listSnapshots({ instanceId, ...page }, { signal }));
  return pages.flatMap(({ snapshots }) => snapshots);
}

async function allPages<Page extends { nextPageToken: string }>(
  fetchPage: (request: { pageSize: number; pageToken: string }) => Promise<Page>,
): Promise<Page[]> {
  const pages: Page[] = [];
  let pageToken = "";
  do {
    const page = await fetchPage({ pageSize: PAGE_SIZE, pageToken });
    pages.push(page);
    pageToken = page.nextPageToken;
  } while (pageToken);
  return pages;
}
