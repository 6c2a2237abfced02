// The ways in which a request may name a snapshot.

import { Code } from "@connectrpc/connect";
import { BaristaError, invalid } from "../../core/errors.js";
import { isUlid } from "../../core/ids.js";
import { ErrorReason } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Queries } from "../../journal/queries.js";
import type { Manifest } from "../../journal/records.js";
import { idOf } from "../../journal/records.js";

/** The listed snapshot that has this id, has this name alone, or is INSTANCE/NAME or INSTANCE/ID. */
export function findListed(read: Queries, given: string): Manifest | undefined {
  const text = given.trim();
  if (isUlid(text)) return read.isListed(text.toUpperCase()) ? read.findSnapshot(text) : undefined;
  // A rollback puts its instance before what the user gave, which may have an instance already.
  const [, instance, idOrName = text] = /^([^/]+)\/([^/]+(?:\/[^/]+)?)$/.exec(text) ?? [];
  const instanceId = instance && idOf(read.instance(instance));
  if (instance && (isUlid(idOrName) || idOrName.includes("/"))) {
    const found = findListed(read, idOrName);
    if (!found || found.snapshot.instanceId === instanceId) return found;
    const { snapshotId, instanceId: owner } = found.snapshot;
    throw invalid(
      `Snapshot ${snapshotId} belongs to instance ${owner}, and not to ${instanceId}. ${listing(given)}`,
    );
  }
  const [found, other] = instanceId
    ? read.snapshots(instanceId).filter((it) => it.snapshot.name === idOrName.toLowerCase())
    : read.snapshotsNamed(text);
  if (!found || !other) return found;
  throw invalid(
    `Several instances have a snapshot named "${text}". Give its id, or one such as ${found.snapshot.instanceId}/${found.snapshot.name}.`,
  );
}

/** The contract has SNAPSHOT_INVALIDATED for a request that would have run the snapshot. */
export function noSnapshot(given: string, reason = ErrorReason.SNAPSHOT_INVALIDATED): BaristaError {
  const [, instance, name] = /([^/]+)\/([^/]+)$/.exec(given) ?? [];
  const what = instance
    ? `Instance ${instance} has no snapshot named "${name}"`
    : `There is no snapshot "${given}"`;
  return new BaristaError(reason, `${what}. ${listing(given)}`, { code: Code.NotFound });
}

function listing(given: string): string {
  const [, instance] = /([^/]+)\/[^/]+$/.exec(given) ?? [];
  return instance
    ? `"barista snapshots --instance ${instance}" lists its own.`
    : `"barista snapshots" lists them.`;
}
