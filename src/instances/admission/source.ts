// What a fork or a template is made from: a snapshot, or an instance of which one is taken for it.

import { create } from "@bufbuild/protobuf";
import { BaristaError, invalid } from "../../core/errors.js";
import { isUlid, newId } from "../../core/ids.js";
import { HOLDING_STATES, wrongState } from "../../core/states.js";
import { Busy } from "../../engine/admission.js";
import type { Admission } from "../../engine/verb.js";
import { CaptureRequestSchema } from "../../gen/barista/journal/v1/journal_pb.js";
import type { NetworkPolicy } from "../../gen/barista/node/v1alpha1/network_pb.js";
import type {
  ForkInstanceRequest,
  InstancePolicy,
  Snapshot,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import {
  ErrorReason,
  InstanceState,
  SnapshotOrigin,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Queries } from "../../journal/queries.js";
import type { InstanceRecord, Manifest } from "../../journal/records.js";
import { deletesSnapshot, idOf } from "../../journal/records.js";
import { hasOtherReferences, LIST, referencesTo } from "../../journal/snapshot-references.js";
import type { Runtime } from "../../runtimes/runtime.js";
import type { Sandboxes } from "../sandboxes.js";
import { findListed, noSnapshot } from "./snapshot-names.js";

/** The states of an instance that has something to capture, now or once its operation has ended. */
const CAPTURABLE = [...HOLDING_STATES, InstanceState.PAUSED, InstanceState.STOPPED];

type SourceRequest = Pick<ForkInstanceRequest, "source"> &
  Partial<Pick<ForkInstanceRequest, "sourceSnapshotId" | "sourceInstanceId">>;

export interface Source {
  parentId: string;
  /** Unset if the request names an instance. */
  manifest?: Manifest;
  content: Manifest | InstanceRecord;
  /** What a fork's policy and network begin as. */
  policy?: InstancePolicy;
  network?: NetworkPolicy;
}

/** Finds the source, and has the operation refer to its snapshot, which may have yet to be taken. */
export function takeSource(
  { tx, draft: { notes } }: Admission,
  sandboxes: Sandboxes,
  request: SourceRequest,
  action: string,
): Source {
  const { read } = tx;
  const found = findSource(read, request);
  const { project } = found.instance;
  // Its secrets and its image are that project's.
  if (project !== read.project)
    throw invalid(`That belongs to the project ${project}. Add --project ${project}.`);
  checkCanFork(sandboxes.runtimeOf(found));
  const manifest = "snapshot" in found ? found : undefined;
  const parentId = manifest?.snapshot.instanceId ?? idOf(found);
  const snapshotId = manifest?.snapshot.snapshotId;
  if (manifest && manifest.snapshot.origin !== SnapshotOrigin.PAUSE) {
    notes.sourceSnapshotId = manifest.snapshot.snapshotId;
    checkNotBeingDeleted(read, manifest.snapshot);
    // A template does not follow the changes to its instance.
    const isOwn =
      read.isListed(notes.sourceSnapshotId) &&
      read.templateNamesOf(notes.sourceSnapshotId).length === 0;
    const { policy, spec } = (isOwn ? read.instance(parentId) : manifest).instance;
    return { parentId, manifest, content: manifest, policy, network: spec.network };
  }

  // A pause goes with the instance's own disk, so it is captured like the instance itself.
  const record = read.instance(parentId);
  if (!record.bootstrap || !CAPTURABLE.includes(record.instance.state)) {
    throw wrongState(record.instance, action, ErrorReason.INVALID_SPEC);
  }
  notes.sourceSnapshotId = newId();
  notes.capture = create(CaptureRequestSchema, {
    instanceId: parentId,
    snapshotId: notes.sourceSnapshotId,
    pauseSnapshotId: snapshotId,
  });
  const { policy, spec } = record.instance;
  return { parentId, manifest, content: record, policy, network: spec.network };
}

function findSource(read: Queries, request: SourceRequest): Manifest | InstanceRecord {
  const { source, sourceSnapshotId, sourceInstanceId } = request;
  if ([source, sourceSnapshotId, sourceInstanceId].filter(Boolean).length !== 1) {
    throw invalid("Name either the snapshot or the instance to go on from.");
  }
  if (sourceInstanceId) return read.instance(sourceInstanceId);
  if (sourceSnapshotId) {
    const manifest = findSnapshotOrTemplate(read, sourceSnapshotId);
    if (manifest) return manifest;
    throw noSnapshot(sourceSnapshotId);
  }

  const record = read.findInstance(source.trim());
  if (record && isUlid(source.trim())) return record;
  const manifest = findSnapshotOrTemplate(read, source);
  if (record && manifest) {
    throw invalid(
      `"${source}" names both the instance ${idOf(record)} and the snapshot ${manifest.snapshot.snapshotId}. Give one of those ids.`,
    );
  }
  const found = record ?? manifest;
  if (found) return found;
  if (source.includes("/")) throw noSnapshot(source);
  const message = `There is no instance or snapshot "${source}". "barista ls", "barista snapshots" and "barista template ls" list them.`;
  throw new BaristaError(ErrorReason.INSTANCE_NOT_FOUND, message);
}

/** A name that could mean two snapshots is refused, so that a new one never takes another's place. */
function findSnapshotOrTemplate(read: Queries, given: string): Manifest | undefined {
  const text = given.trim();
  const byId = read.findSnapshot(text);
  if (byId && referencesTo(read, byId.snapshot.snapshotId).length > 0) return byId;
  const template = read.findTemplate(text);
  if (!template) return findListed(read, text);
  const { snapshotId } = template;
  const other = read.snapshotsNamed(text).find((it) => it.snapshot.snapshotId !== snapshotId);
  if (!other) return read.findSnapshot(snapshotId);
  throw invalid(
    `"${text}" names both a template, whose snapshot is ${snapshotId}, and the snapshot ${other.snapshot.snapshotId}. Give one of those ids.`,
  );
}

/** Files are deleted while their snapshot is still listed, and a new reference would come too late. */
function checkNotBeingDeleted(read: Queries, snapshot: Snapshot): void {
  const { snapshotId, instanceId } = snapshot;
  const open = read.openOperationOn(instanceId);
  if (open && deletesSnapshot(open, snapshot) && !hasOtherReferences(read, snapshotId, LIST)) {
    throw new Busy(instanceId, `instance ${instanceId}`, open.operation);
  }
}

function checkCanFork({ name, capabilities }: Runtime): void {
  if (capabilities.cowFork || capabilities.fullCopyFork) return;
  const message = `The ${name} runtime cannot fork. Use one that has cow_fork or full_copy_fork in "barista node info".`;
  throw new BaristaError(ErrorReason.CAPABILITY_MISSING, message);
}
