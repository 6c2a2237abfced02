// What a fork has from its parent, and what it has of its own.

import { create } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { required } from "../../core/required.js";
import { type Caller, InstanceRecordSchema } from "../../gen/barista/journal/v1/journal_pb.js";
import type { ForkInstanceRequest } from "../../gen/barista/node/v1alpha1/node_pb.js";
import { LineageSchema, ProcessSchema } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { InstanceRecord } from "../../journal/records.js";
import { asInstanceRecord } from "../../journal/records.js";
import type { Transaction } from "../../journal/transaction.js";
import { checkHostFolders } from "../../projects/privileges.js";
import { newToken } from "../secrets.js";
import { checkedMounts } from "./mounts.js";
import { changedNetwork, checkSecretsExist } from "./network.js";
import { checkPolicy, policyForFork } from "./policy.js";
import type { Source } from "./source.js";
import { checkSpec, unusedId } from "./spec-checks.js";

/** The fork's record. The parent's gets a lineage, if this is its first fork. */
export function forkRecord(
  source: Source,
  request: ForkInstanceRequest,
  tx: Transaction,
  caller: Caller | undefined,
): InstanceRecord {
  const { instance, guestAddress, requiresHardwareIsolation } = source.content;
  const { process = create(ProcessSchema) } = instance.spec;
  const staysUp = process.staysUp || request.staysUp;
  const spec = {
    ...instance.spec,
    instanceId: request.targetInstanceId,
    labels: { ...instance.spec.labels, ...request.labels },
    process: { ...process, staysUp, env: { ...process.env, ...request.env } },
    network: changedNetwork(source.network, request, caller),
    mounts: checkedMounts(tx.read, request.mounts, instance.spec.mounts),
  };
  if (caller) checkHostFolders(caller, spec.mounts);
  checkSpec(spec);
  const { project } = instance;
  checkSecretsExist(tx.read, project, request.network);
  const instanceId = unusedId(tx.read, project, spec.instanceId);
  const bootstrap = required(source.content.bootstrap, "the parent's bootstrap");
  const { parentId } = source;
  const lineageId = instance.lineage?.lineageId ?? parentId;
  const parent = tx.read.findInstance(parentId);
  if (parent && !parent.instance.lineage) {
    tx.edit(parentId).instance.lineage = create(LineageSchema, { lineageId });
  }

  const record = create(InstanceRecordSchema, {
    instance: {
      spec: { ...spec, instanceId },
      policy: checkPolicy(tx, { instanceId, project }, policyForFork(source.policy, request)),
      project,
      resources: instance.resources,
      bootResources: instance.bootResources,
      runtime: instance.runtime,
      createdAt: timestampFromMs(tx.nowMs),
      lineage: {
        lineageId,
        sourceSnapshotId: source.manifest?.snapshot.snapshotId,
        parentInstanceId: parentId,
      },
    },
    bootstrap: {
      ...bootstrap,
      staysUp,
      token: newToken(),
      env: { ...bootstrap.env, ...request.env },
    },
    inheritedToken: bootstrap.token,
    guestAddress,
    requiresHardwareIsolation,
  });
  return asInstanceRecord(record);
}
