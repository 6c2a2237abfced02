// Who needs an image. Whoever is about to use one is in the journal first, and asks the store second.
import { BaristaError } from "../core/errors.js";
import { displayName, EXISTING_STATES } from "../core/states.js";
import { ErrorReason } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { ImageStore } from "../images/image-store.js";
import type { Journal } from "../journal/journal.js";
import type { Queries } from "../journal/queries.js";
import { idOf, imageDigestOf } from "../journal/records.js";
import type { SnapshotStore } from "../snapshots/snapshot-store.js";
import type { Sandboxes } from "./sandboxes.js";

const MAX_NAMED = 5;

export interface ImageUsersNeeds {
  journal: Journal;
  sandboxes: Sandboxes;
  snapshots: Pick<SnapshotStore, "list">;
  images: Pick<ImageStore, "list" | "remove">;
}

/** For each image that is needed now, who needs it, in words. It throws if the journal cannot tell. */
export function imageNeeds(read: Queries): Map<string, string> {
  const needs = new Map<string, Set<string>>();
  const add = (digest: string, who: string) =>
    needs.set(digest, (needs.get(digest) ?? new Set<string>()).add(who));
  const live = new Set<string>();
  for (const record of read.scanInstances(EXISTING_STATES)) {
    add(imageDigestOf(record), displayName(record.instance));
    live.add(idOf(record));
  }
  for (const manifest of read.scanManifests()) {
    const { snapshotId, instanceId } = manifest.snapshot;
    const digest = imageDigestOf(manifest);
    const templates = read.templateNamesOf(snapshotId);
    for (const name of templates) add(digest, `the template ${name}`);
    if (templates.length === 0 && !live.has(instanceId))
      add(digest, `the snapshots of the destroyed instance ${instanceId}`);
  }
  const damagedIds = read.damagedLiveIds();
  if (damagedIds.length > 0) throw cannotTell(`its record of ${some(damagedIds)} is damaged`);
  for (const { operation } of read.openOperations()) {
    if (operation.image) add(operation.image.digest, `the ${operation.kind} ${operation.opId}`);
  }
  return new Map([...needs].map(([digest, all]) => [digest, some([...all])]));
}

/** Throws while there is a disk or a snapshot that the journal knows nothing of, not even its image. */
export async function checkNoStrays({
  journal,
  sandboxes,
  snapshots,
}: ImageUsersNeeds): Promise<void> {
  const { read } = journal;
  if (read.strayIds().length === 0) return;
  const holdings = await Promise.all(sandboxes.runtimes.map((runtime) => runtime.list()));
  const present = [...holdings.flat().map((it) => it.instanceId), ...(await snapshots.list())];
  const strays = read.strayIds().filter((id) => present.includes(id));
  if (strays.length > 0) throw cannotTell(`it knows nothing of the files of ${some(strays)}`);
}

function cannotTell(why: string): BaristaError {
  return new BaristaError(
    ErrorReason.UNSPECIFIED,
    `No image is removed while the journal cannot tell which are needed: ${why}. Put back a journal.db that has what is missing.`,
  );
}

function some(all: string[]): string {
  const more = all.length > MAX_NAMED ? ` and ${all.length - MAX_NAMED} more` : "";
  return all.slice(0, MAX_NAMED).join(", ") + more;
}
