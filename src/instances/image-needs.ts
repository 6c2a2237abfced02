// Who needs an image. Whoever is about to use one is in the journal first, and asks the store second.
import { BaristaError } from "../core/errors.js";
import { displayName } from "../core/states.js";
import { ErrorReason, InstanceState } from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Queries } from "../journal/queries.js";
import type { InstanceRecord } from "../journal/records.js";
import type { Services } from "./services.js";

const MAX_NAMED = 5;

export const imageDigestOf = ({ instance }: InstanceRecord) => instance.spec.template?.oci?.digest;

/** For each image that is needed now, who needs it, in words. It throws if the journal cannot tell. */
export function imageNeeds(read: Queries): Map<string, string> {
  const { records, damagedIds } = read.instancesWithFiles();
  if (damagedIds.length > 0) throw cannotTell(`its record of ${some(damagedIds)} is damaged`);

  const needs = new Map<string, string[]>();
  const add = (digest = "", who: string) => needs.set(digest, [...(needs.get(digest) ?? []), who]);
  for (const record of records) {
    const { state, spec } = record.instance;
    const isDestroyed = state === InstanceState.DESTROYED;
    const who = isDestroyed
      ? `the snapshots of the destroyed instance ${spec.instanceId}`
      : displayName(record.instance);
    add(imageDigestOf(record), who);
  }
  for (const { operation } of read.openOperations()) {
    if (operation.image) add(operation.image.digest, `the pull ${operation.opId}`);
  }
  return new Map([...needs].map(([digest, all]) => [digest, some(all)]));
}

/** Throws while there is a disk or a snapshot that the journal knows nothing of, not even its image. */
export async function checkNoStrays({ journal, sandboxes, snapshots }: Services): Promise<void> {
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
