import { create } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import type { Clock } from "../core/clock.js";
import { invalid } from "../core/errors.js";
import { isUlid } from "../core/ids.js";
import { required } from "../core/required.js";
import { ALL_STATES } from "../core/states.js";
import type {
  Instance,
  ListInstancesRequest,
  ListSnapshotsRequest,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { InstanceState, ProcessSchema } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Custody } from "../instances/custody.js";
import type { Standbys } from "../instances/standbys.js";
import type { Journal } from "../journal/journal.js";
import type { Page, Queries } from "../journal/queries.js";
import { type InstanceRecord, idOf } from "../journal/records.js";
import { liveLeases } from "../sleep/leases.js";
import { ttlEndMs } from "../sleep/next-action.js";
import type { Uses } from "../sleep/uses.js";

export interface PresentNeeds {
  journal: Journal;
  uses: Uses;
  standbys: Standbys;
  clock: Clock;
  custody: Pick<Custody, "backupOf" | "nodeId">;
}

/** The instance as clients see it, with the fields that are worked out and not stored. */
export function present(needs: PresentNeeds, record: InstanceRecord): Instance {
  const { journal, uses, standbys, clock, custody } = needs;
  const { instance, bootstrap } = record;
  const endMs = ttlEndMs(record, uses.of(idOf(record)), clock.now());
  const { startCmd, readyCmd, workdir, user, staysUp } = bootstrap ?? {};
  const standby = instance.state === InstanceState.PAUSED ? standbys.of(idOf(record)) : undefined;
  return {
    ...instance,
    backup: custody.backupOf(record),
    nodeId: custody.nodeId,
    standbyUntil: standby && timestampFromMs(standby.untilMs),
    process: bootstrap && create(ProcessSchema, { startCmd, readyCmd, workdir, user, staysUp }),
    ttlDeadline: endMs === undefined ? undefined : timestampFromMs(endMs),
    leases: liveLeases(record, clock.now()),
    latestSnapshotId: record.pauseSnapshotId || journal.read.newestSnapshotId(idOf(record)),
  };
}

export function hasLabels(
  labels: Record<string, string>,
  selector: Record<string, string>,
): boolean {
  return Object.entries(selector).every(([key, value]) => labels[key] === value);
}

export function listInstances(needs: PresentNeeds, request: ListInstancesRequest) {
  const states = request.states.length > 0 ? request.states : ALL_STATES;
  const { items, nextPageToken } = paged(
    request,
    (page) => needs.journal.read.instances(states, page),
    idOf,
    (record) => hasLabels(record.instance.spec.labels, request.labelSelector),
  );
  return { instances: items.map((record) => present(needs, record)), nextPageToken };
}

export function listSnapshots(read: Queries, request: ListSnapshotsRequest) {
  const instanceId = request.instanceId && idOf(read.instance(request.instanceId));
  const { items, nextPageToken } = paged(
    request,
    (page) => read.snapshots(instanceId, page).map(({ snapshot }) => snapshot),
    ({ snapshotId }) => snapshotId,
  );
  return { snapshots: items, nextPageToken };
}

export function listTemplates(read: Queries, name: string) {
  // Like any listing, the whole one leaves out what is damaged.
  const intact = name ? [] : read.templateManifests().map(({ snapshot }) => snapshot.snapshotId);
  const records = name
    ? [read.findTemplate(name.trim()) ?? []].flat()
    : read.templates().filter(({ snapshotId }) => intact.includes(snapshotId));
  const templates = records.map(({ name, snapshotId, createdAt, labels, project }) => {
    const { snapshot, instance, bootstrap } = required(
      read.findSnapshot(snapshotId),
      "a template's snapshot",
    );
    const { spec, runtime, resources } = instance;
    return {
      name,
      snapshot,
      image: spec.template?.oci,
      runtime,
      resources,
      createdAt,
      labels,
      project,
      process: {
        readyCmd: spec.process?.readyCmd,
        user: bootstrap?.user,
        workdir: bootstrap?.workdir,
      },
      hooks: spec.hooks,
    };
  });
  return { templates };
}

export function checkPageToken(token: string): void {
  if (token && !isUlid(token))
    throw invalid("The page_token is not one of this node's. Pass on next_page_token as it came.");
}

/** A token is the last id of its page, so changes between pages neither repeat nor hide the rest. */
function paged<T>(
  { pageSize, pageToken }: { pageSize: number; pageToken: string },
  read: (page: Page) => T[],
  idOfItem: (item: T) => string,
  isWanted: (item: T) => boolean = () => true,
) {
  checkPageToken(pageToken);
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
