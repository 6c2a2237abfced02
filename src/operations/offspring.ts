// What a fork has from its parent, and what it has of its own.
import { create } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { required } from "../core/required.js";
import { InstanceRecordSchema } from "../gen/barista/journal/v1/journal_pb.js";
import {
  type ForkInstanceRequest,
  LineageSchema,
  ProcessSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { asInstanceRecord, type InstanceRecord, idOf } from "../journal/records.js";
import { checkPolicy, policyForFork } from "./instance-policy.js";
import { linkOf } from "./sandboxes.js";
import { newToken } from "./secrets.js";
import { checkSpec, unusedId } from "./spec-checks.js";
import type { Admission } from "./verb.js";

/** The fork's record. The parent's gets a lineage, if this is its first fork. */
export function offspringOf(
  parent: InstanceRecord,
  request: ForkInstanceRequest,
  { tx, services: { network } }: Admission,
): InstanceRecord {
  const { instance } = parent;
  const { process = create(ProcessSchema) } = instance.spec;
  const spec = {
    ...instance.spec,
    instanceId: request.targetInstanceId,
    labels: { ...instance.spec.labels, ...request.labels },
    process: { ...process, env: { ...process.env, ...request.env } },
    network: request.network ?? instance.spec.network,
  };
  checkSpec(spec);
  const instanceId = unusedId(tx.read, spec.instanceId);
  const bootstrap = required(parent.bootstrap, "the parent's bootstrap");
  const lineageId = instance.lineage?.lineageId ?? idOf(parent);
  if (!instance.lineage) tx.edit(lineageId).instance.lineage = create(LineageSchema, { lineageId });

  const { guestAddress } = linkOf(parent);
  const isTaken = (address: string) => address === guestAddress || tx.read.addressIsTaken(address);
  const record = create(InstanceRecordSchema, {
    instance: {
      spec: { ...spec, instanceId },
      policy: checkPolicy(tx, instanceId, policyForFork(instance.policy, request)),
      resources: instance.resources,
      runtime: instance.runtime,
      createdAt: timestampFromMs(tx.nowMs),
      lineage: {
        lineageId,
        sourceSnapshotId: request.sourceSnapshotId.toUpperCase(),
        parentInstanceId: idOf(parent),
      },
    },
    bootstrap: { ...bootstrap, token: newToken(), env: { ...bootstrap.env, ...request.env } },
    inheritedToken: bootstrap.token,
    address: network?.subnet.allocate(isTaken),
    guestAddress,
    requiresHardwareIsolation: parent.requiresHardwareIsolation,
  });
  return asInstanceRecord(record);
}
