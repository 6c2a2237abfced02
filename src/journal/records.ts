import { create, fromBinary } from "@bufbuild/protobuf";
import { timestampMs } from "@bufbuild/protobuf/wkt";
import { DEFAULT_PROJECT } from "../core/projects.js";
import { required } from "../core/required.js";
import * as stored from "../gen/barista/journal/v1/journal_pb.js";
import {
  type Capsule,
  type CapsuleManifest,
  DestroyInstanceRequestSchema,
  type Instance,
  type InstanceSpec,
  type Operation,
  type Resources,
  type Snapshot,
  SnapshotTier,
  TtlAction,
} from "../gen/barista/node/v1alpha1/node_pb.js";

// The stored messages, narrowed to say which of their fields are always set.

export type InstanceRecord = stored.InstanceRecord & {
  instance: Instance & { spec: InstanceSpec; resources: Resources };
};
export type OperationRecord = stored.OperationRecord & {
  operation: Operation;
  notes: stored.OperationNotes;
};
export type Manifest = stored.SnapshotManifest &
  Pick<InstanceRecord, "instance"> & { snapshot: Snapshot };
export type StoredCapsule = Capsule & { manifest: CapsuleManifest };
export type CapsuleRecord = {
  capsule: StoredCapsule;
  content: stored.CapsuleContent & { source: Manifest };
};

export function asInstanceRecord(record: stored.InstanceRecord): InstanceRecord {
  required(record.instance?.spec && record.instance.resources, "an instance's spec");
  return inProject(record as InstanceRecord, record.instance);
}

export function asOperationRecord(record: stored.OperationRecord): OperationRecord {
  required(record.operation && record.notes, "an operation's content");
  return inProject(record as OperationRecord, record.operation);
}

export function asManifest(manifest: stored.SnapshotManifest): Manifest {
  required(manifest.snapshot && manifest.instance?.spec, "a snapshot's content");
  return inProject(manifest as Manifest, manifest.instance);
}

/** What was stored before format 4 names no project. */
function inProject<T>(record: T, owned: { project: string } | undefined): T {
  if (owned) owned.project ||= DEFAULT_PROJECT;
  return record;
}

/** The column of instances' names is unique across projects. */
export const uniqueName = (project: string, name: string) =>
  project === DEFAULT_PROJECT ? name : `${project}/${name}`;

export const decodeInstance = (bytes: Uint8Array) =>
  asInstanceRecord(fromBinary(stored.InstanceRecordSchema, bytes));
export const decodeOperation = (bytes: Uint8Array) =>
  asOperationRecord(fromBinary(stored.OperationRecordSchema, bytes));
export const decodeManifest = (bytes: Uint8Array) =>
  asManifest(fromBinary(stored.SnapshotManifestSchema, bytes));

export function decodeTemplate(bytes: Uint8Array): stored.TemplateRecord {
  const template = fromBinary(stored.TemplateRecordSchema, bytes);
  return inProject(template, template);
}

export const isOffloaded = ({ snapshot }: Manifest) => snapshot.tier === SnapshotTier.OBJECT_STORE;

/** What a snapshot costs its project, whether or not it has been compacted since. */
export const fullBytesOf = ({ fullBytes, snapshot: { sizeBytes } }: Manifest) =>
  fullBytes > sizeBytes ? fullBytes : sizeBytes;

/** The manifest of a snapshot that is taken of this instance. */
export function manifestOf(record: InstanceRecord, snapshot: Snapshot, cpuFeatures = ""): Manifest {
  const { bootstrap, guestAddress, requiresHardwareIsolation } = record;
  const { spec, policy, resources, bootResources, runtime, lineage, project } = record.instance;
  const instance = { spec, policy, resources, bootResources, runtime, lineage, project };
  const content = {
    snapshot,
    instance,
    bootstrap,
    guestAddress,
    requiresHardwareIsolation,
    cpuFeatures,
  };
  return asManifest(create(stored.SnapshotManifestSchema, content));
}

/** Takes the token and the environment out of a destroyed instance's record. */
export function wipeSecrets(record: InstanceRecord): void {
  const { process } = record.instance.spec;
  record.bootstrap = undefined;
  record.inheritedToken = "";
  if (process) process.env = {};
}

export const idOf = (record: Pick<InstanceRecord, "instance">) => record.instance.spec.instanceId;

/** The sizes that the instance's memory was booted with. */
export const bootResourcesOf = ({ instance }: Pick<InstanceRecord, "instance">) =>
  instance.bootResources ?? instance.resources;

export const imageDigestOf = ({ instance }: Pick<InstanceRecord, "instance">) =>
  instance.spec.template?.oci?.digest ?? "";

export function deadlineOf({ instance: { policy } }: InstanceRecord) {
  const atMs = policy?.deadline ? timestampMs(policy.deadline) : Infinity;
  return { atMs, action: policy?.deadlineAction ?? TtlAction.UNSPECIFIED };
}

/** Whether an open operation may be deleting the files of this listed snapshot. */
export function deletesSnapshot(
  { operation, notes, request }: OperationRecord,
  snapshot: Snapshot,
): boolean {
  if (operation.instanceId !== snapshot.instanceId) return false;
  // A destroy has the notes of an operation that it has cancelled, which may still be at work.
  const isNoted = notes.snapshotId === snapshot.snapshotId;
  if (operation.kind !== "destroy") return operation.kind === "delete_snapshot" && isNoted;
  return isNoted || !fromBinary(DestroyInstanceRequestSchema, request).keepSnapshots;
}
