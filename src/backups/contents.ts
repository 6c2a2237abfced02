// What the bucket should have of an instance, and whether it does.
import { hash } from "node:crypto";
import { create, toBinary } from "@bufbuild/protobuf";
import { timestampMs } from "@bufbuild/protobuf/wkt";
import { RESTING_STATES } from "../core/states.js";
import type { Backup, Head } from "../gen/barista/journal/v1/bucket_pb.js";
import { InstanceRecordSchema } from "../gen/barista/journal/v1/journal_pb.js";
import { InstanceState, SnapshotOrigin } from "../gen/barista/node/v1alpha1/node_pb.js";
import { isBeingWritten, volumesOf } from "../instances/admission/mounts.js";
import type { Queries } from "../journal/queries.js";
import { asInstanceRecord, type InstanceRecord, idOf, type Manifest } from "../journal/records.js";

/** These hold states that the instance has been turned away from. */
const SET_ASIDE = [SnapshotOrigin.DISPLACED, SnapshotOrigin.REFUSED];

export interface Contents {
  /** Without what belongs to this node, or to the passing moment. */
  record: InstanceRecord;
  /** Stands for the instance's own disk and paused memory. It is empty unless the instance rests. */
  restVersion: string;
  /** Likewise for the volumes that it mounts, which others may write while it rests. */
  volumeVersion: string;
  /** All but its pause. */
  snapshots: Manifest[];
  fingerprint: string;
}

export function contentsOf(read: Queries, given: InstanceRecord): Contents {
  const { state, stopReason, resources } = given.instance;
  const isAtRest = RESTING_STATES.includes(state);
  const { spec, policy, bootResources, runtime, lineage, project } = given.instance;
  const { createdAt, wakeAt, executionEpoch, held } = given.instance;
  const record = asInstanceRecord(
    create(InstanceRecordSchema, {
      instance: {
        ...{ spec, policy, resources, bootResources, runtime, lineage, project },
        ...{ createdAt, wakeAt, executionEpoch, held, stopReason },
        state: isAtRest || state === InstanceState.DESTROYED ? state : InstanceState.RUNNING,
      },
      pauseSnapshotId: isAtRest ? given.pauseSnapshotId : "",
      bootstrap: given.bootstrap,
      bundleRef: given.bundleRef,
      guestAddress: given.guestAddress,
      requiresHardwareIsolation: given.requiresHardwareIsolation,
      inheritedToken: given.inheritedToken,
      incarnation: given.incarnation,
      creator: given.creator,
      envIsChanged: given.envIsChanged,
      rollbackSnapshotId: given.rollbackSnapshotId,
      rolledBackAt: given.rolledBackAt,
    }),
  );
  const restVersion = isAtRest
    ? `${given.restOpId} ${given.pauseSnapshotId} ${resources.diskMib}`
    : "";
  const volumeVersion = (isAtRest ? volumesOf(given) : [])
    .map((name) => read.projects.volumeVersion(project, name))
    .join("");
  const snapshots = read
    .snapshots(idOf(given))
    .filter(({ snapshot }) => snapshot.origin !== SnapshotOrigin.PAUSE);
  const versions = Buffer.from(
    [restVersion + volumeVersion, ...snapshots.map(({ snapshot }) => snapshot.snapshotId)].join(),
  );
  const fingerprint = hash(
    "sha256",
    Buffer.concat([toBinary(InstanceRecordSchema, record), versions]),
  );
  return { record, restVersion, volumeVersion, snapshots, fingerprint };
}

/** Whether the instance rests, and the bucket has all of it. */
export function isCurrent(read: Queries, record: InstanceRecord): boolean {
  if (!RESTING_STATES.includes(record.instance.state)) return false;
  if (changingVolumesOf(read, record).length > 0) return false;
  const summary = read.heads.summary(idOf(record));
  return !!summary && summary.fingerprint === contentsOf(read, record).fingerprint;
}

/** The instance's volumes that are being written, and so are ahead of any upload. */
export function changingVolumesOf(read: Queries, record: InstanceRecord): string[] {
  return volumesOf(record).filter((name) => isBeingWritten(read, record.instance.project, name));
}

export const snapshotOf = (backup: Backup | undefined) => backup?.manifest?.snapshot;

export const snapshotIdIn = (backup: Backup) => snapshotOf(backup)?.snapshotId ?? "";

/** What a recovery goes on from. */
export function latestIn({ record, rest, isAtRest, snapshots }: Head): Backup | undefined {
  if (isAtRest) return rest;
  const timeOf = (backup: Backup) => {
    const { snapshotId, createdAt, origin = SnapshotOrigin.UNSPECIFIED } = snapshotOf(backup) ?? {};
    if (record?.rolledBackAt && snapshotId === record.rollbackSnapshotId)
      return timestampMs(record.rolledBackAt);
    return createdAt && !SET_ASIDE.includes(origin) ? timestampMs(createdAt) : 0;
  };
  return [rest ?? [], snapshots]
    .flat()
    .sort((a, b) => timeOf(a) - timeOf(b))
    .at(-1);
}
