// Makes an instance or a template of a head. Its files stay in the bucket until they are needed.
import { clone, create, equals } from "@bufbuild/protobuf";
import { TimestampSchema } from "@bufbuild/protobuf/wkt";
import { subjectOf } from "../bucket/bucket.js";
import { invalid } from "../core/errors.js";
import { newId } from "../core/ids.js";
import { madeImageRef } from "../core/image-source.js";
import { required } from "../core/required.js";
import { templateHash } from "../core/snapshot-keys.js";
import {
  type Backup,
  type Head,
  HeadSchema,
  HeadSummarySchema,
} from "../gen/barista/journal/v1/bucket_pb.js";
import {
  CapsuleObjectType,
  EventType,
  InstanceState,
  ResourcesSchema,
  SnapshotOrigin,
  SnapshotTier,
  StopReasonSchema,
  TemplateRefSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import type { Volume } from "../gen/barista/node/v1alpha1/volumes_pb.js";
import { ARCH } from "../host/machine.js";
import { digestFor } from "../images/made-images.js";
import { usersOf } from "../instances/admission/mounts.js";
import { amended, hasMemory } from "../instances/snapshot-catalog.js";
import type { Queries } from "../journal/queries.js";
import {
  asInstanceRecord,
  asManifest,
  bootResourcesOf,
  type InstanceRecord,
  idOf,
  imageDigestOf,
  type Manifest,
} from "../journal/records.js";
import { byTemplate, deleteIfLast } from "../journal/snapshot-references.js";
import type { Transaction } from "../journal/transaction.js";
import { latestIn } from "./contents.js";

export interface FoundHead {
  name: string;
  head: Head;
}

export function adoptInstance(
  tx: Transaction,
  found: FoundHead,
  { epoch, held }: { epoch: bigint; held: boolean },
): void {
  const head = clone(HeadSchema, found.head);
  const record = asInstanceRecord(required(head.record, "a head's instance"));
  const { instance } = record;
  const instanceId = idOf(record);
  const backup = required(latestIn(head), "a head's backup");
  for (const it of [backup, ...head.snapshots]) localize(it);
  // The node may have one already, as a template's.
  for (const it of head.snapshots)
    tx.putSnapshot(tx.read.findSnapshot(manifestIn(it).snapshot.snapshotId) ?? manifestIn(it));

  const isDestroyed = instance.state === InstanceState.DESTROYED;
  if (!isDestroyed) {
    if (!head.isAtRest) goBackTo(record, backup);
    const source = manifestIn(backup);
    instance.spec.template = source.instance.spec.template;
    const pause = {
      snapshotId: record.pauseSnapshotId,
      instanceId,
      name: "",
      origin: SnapshotOrigin.PAUSE,
    };
    head.rest = { ...backup, manifest: amended(source, pause) };
    if (record.pauseSnapshotId) tx.putSnapshot(manifestIn(head.rest));
    for (const volume of newVolumesOf(tx.read, backup)) tx.projects.addVolume(volume);
  }
  Object.assign(instance, { executionEpoch: epoch, held: held && !isDestroyed });
  record.isOffloaded = !isDestroyed;

  const namesake =
    instance.policy?.name && tx.read.of(instance.project).findInstance(instance.policy.name);
  if (instance.policy && namesake && idOf(namesake) !== instanceId) {
    tx.emit({
      type: EventType.DEGRADATION,
      instanceId,
      message: `it has lost its name ${instance.policy.name}, which ${idOf(namesake)} has`,
    });
    instance.policy.name = "";
  }
  tx.addInstance(record);
  const { createdAt: takenAt } = manifestIn(backup).snapshot;
  const snapshotIds = head.snapshots.map((it) => manifestIn(it).snapshot.snapshotId);
  tx.heads.put(
    instanceId,
    create(HeadSummarySchema, { name: found.name, takenAt, snapshotIds }),
    head,
  );
  const message = `taken from the bucket, as it was at ${new Date(Number(takenAt?.seconds) * 1000).toISOString()}`;
  tx.emit({ type: EventType.EPOCH_ROTATED, instanceId, state: instance.state, message });
}

/** It takes the place of any template of its name. */
export function adoptTemplate(tx: Transaction, found: FoundHead): void {
  const head = clone(HeadSchema, found.head);
  const template = required(head.template, "a head's template");
  const backup = required(head.snapshots[0], "a template's snapshot");
  const replaced = tx.read.of(template.project).findTemplate(template.name);
  if (replaced && replaced.snapshotId !== template.snapshotId)
    deleteIfLast(tx, replaced.snapshotId, byTemplate(replaced.name));
  localize(backup);
  if (!tx.read.findSnapshot(template.snapshotId)) tx.putSnapshot(manifestIn(backup), false);
  tx.putTemplate(template);
  tx.heads.put(subjectOf(found.name), create(HeadSummarySchema, { name: found.name }), head);
}

/** The backup's volumes that the node lacks. It throws if it has others under their names. */
export function newVolumesOf(read: Queries, { parts }: Backup): Volume[] {
  const volumes = new Map(parts.flatMap(({ volume }) => (volume ? [[volume.name, volume]] : [])));
  return [...volumes.values()].filter((volume) => {
    const present = read.of(volume.project).projects.findVolume(volume.name);
    if (!present) return true;
    const [ours, theirs] = [present, volume].map((it) => it.createdAt ?? create(TimestampSchema));
    // It has come with another instance that mounts it.
    if (
      ours &&
      theirs &&
      equals(TimestampSchema, ours, theirs) &&
      usersOf(read, present).length > 0
    )
      return false;
    throw invalid(
      `This node has another volume "${volume.name}". Remove it, or recover the instance on another node.`,
    );
  });
}

/** As a rollback does. */
function goBackTo(record: InstanceRecord, backup: Backup): void {
  const source = manifestIn(backup);
  const { instance } = record;
  const booted = bootResourcesOf(source);
  const keepsMemory = hasMemory(source);
  record.pauseSnapshotId = keepsMemory ? newId() : "";
  record.bundleRef = manifestIn(backup).snapshot.runtimeBundleRef;
  record.guestAddress = manifestIn(backup).guestAddress;
  record.inheritedToken = backup.inheritedToken;
  record.incarnation = newId();
  instance.bootResources = equals(ResourcesSchema, booted, instance.resources) ? undefined : booted;
  instance.state = keepsMemory ? InstanceState.PAUSED : InstanceState.STOPPED;
  if (!keepsMemory)
    instance.stopReason = create(StopReasonSchema, { detail: "Its last upload had no memory." });
}

const manifestIn = ({ manifest }: Backup): Manifest =>
  asManifest(required(manifest, "a backup's manifest"));

/**
 * Saved memory knows where things lie in a packed image, and two nodes never pack one alike. So that image
 * gets a digest of its own here, beside any that this node has packed itself.
 */
function localize(backup: Backup): void {
  const manifest = manifestIn(backup);
  Object.assign(manifest.snapshot, { tier: SnapshotTier.OBJECT_STORE, compacted: false });
  const packed = backup.parts.find(({ type }) => type === CapsuleObjectType.PACKED_IMAGE);
  if (!packed) return;
  const oci = madeImageRef("adopted", digestFor(packed.identity));
  manifest.instance.spec.template = create(TemplateRefSchema, { oci });
  manifest.snapshot.templateHash = templateHash({
    imageDigest: imageDigestOf(manifest),
    resources: bootResourcesOf(manifest),
    bundleRef: manifest.snapshot.runtimeBundleRef,
    arch: ARCH,
  });
}
