import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { invalid } from "../core/errors.js";
import { isUlid } from "../core/ids.js";
import { ALL_STATES } from "../core/states.js";
import type {
  Instance,
  ListInstancesRequest,
  ListSnapshotsRequest,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { liveLeases } from "../instances/leases.js";
import type { Services } from "../instances/services.js";
import type { Page } from "../journal/queries.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import { ttlDeadlineMs } from "../upkeep/ttl.js";

/** The instance as clients see it, with the fields that are worked out and not stored. */
export function present(services: Services, record: InstanceRecord): Instance {
  const deadlineMs = ttlDeadlineMs(services, record);
  const newest = () => services.journal.read.newestSnapshotId(idOf(record));
  return {
    ...record.instance,
    ttlDeadline: deadlineMs === undefined ? undefined : timestampFromMs(deadlineMs),
    leases: liveLeases(record, services.clock.now()),
    latestSnapshotId: record.pauseSnapshotId || newest(),
  };
}

export function hasLabels({ instance }: InstanceRecord, selector: Record<string, string>): boolean {
  return Object.entries(selector).every(([key, value]) => instance.spec.labels[key] === value);
}

export function listInstances(services: Services, request: ListInstancesRequest) {
  const states = request.states.length > 0 ? request.states : ALL_STATES;
  const { items, nextPageToken } = paged(
    request,
    (page) => services.journal.read.instances(states, page),
    idOf,
    (record) => hasLabels(record, request.labelSelector),
  );
  return { instances: items.map((record) => present(services, record)), nextPageToken };
}

export function listSnapshots({ journal: { read } }: Services, request: ListSnapshotsRequest) {
  const instanceId = request.instanceId && idOf(read.instance(request.instanceId));
  const { items, nextPageToken } = paged(
    request,
    (page) => read.snapshots(instanceId, page).map(({ snapshot }) => snapshot),
    ({ snapshotId }) => snapshotId,
  );
  return { snapshots: items, nextPageToken };
}

/** A token is the last id of its page, so changes between pages neither repeat nor hide the rest. */
function paged<T>(
  { pageSize, pageToken }: { pageSize: number; pageToken: string },
  read: (page: Page) => T[],
  idOfItem: (item: T) => string,
  isWanted: (item: T) => boolean = () => true,
) {
  if (pageToken && !isUlid(pageToken)) {
    throw invalid("The page_token is not one of this node's. Pass on next_page_token as it came.");
  }
  const size = pageSize || Infinity;
  const found: T[] = [];
  // One more than a page shows whether another follows.
  for (let after = pageToken; found.length <= size; ) {
    const batch = read({ after, limit: Math.min(size + 1, 1000) });
    const last = batch.at(-1);
    if (!last) break;
    found.push(...batch.filter(isWanted));
    after = idOfItem(last);
  }
  const last = found.length > size ? found[size - 1] : undefined;
  return { items: found.slice(0, size), nextPageToken: last ? idOfItem(last) : "" };
}
