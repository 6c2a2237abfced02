// What a fork has from its parent, and what it has of its own.

import { create } from "@bufbuild/protobuf";
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { invalid } from "../../core/errors.js";
import { required } from "../../core/required.js";
import { InstanceRecordSchema } from "../../gen/barista/journal/v1/journal_pb.js";
import type {
  ForkInstanceRequest,
  NetworkPolicy,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import {
  LineageSchema,
  NetworkPolicySchema,
  ProcessSchema,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { InstanceRecord } from "../../journal/records.js";
import { asInstanceRecord } from "../../journal/records.js";
import type { Transaction } from "../../journal/transaction.js";
import { newToken } from "../secrets.js";
import { checkPolicy, policyForFork } from "./policy.js";
import type { Source } from "./source.js";
import { checkSpec, unusedId } from "./spec-checks.js";

/** The fork's record. The parent's gets a lineage, if this is its first fork. */
export function forkRecord(
  source: Source,
  request: ForkInstanceRequest,
  tx: Transaction,
): InstanceRecord {
  const { instance, guestAddress, requiresHardwareIsolation } = source.content;
  const { process = create(ProcessSchema) } = instance.spec;
  const staysUp = process.staysUp || request.staysUp;
  const spec = {
    ...instance.spec,
    instanceId: request.targetInstanceId,
    labels: { ...instance.spec.labels, ...request.labels },
    process: { ...process, staysUp, env: { ...process.env, ...request.env } },
    network: networkForFork(instance.spec.network, request),
  };
  checkSpec(spec);
  const instanceId = unusedId(tx.read, spec.instanceId);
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
      policy: checkPolicy(tx, instanceId, policyForFork(source.policy, request)),
      resources: instance.resources,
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

/** The request adds to the parent's network, and replaces only the fields that its mask names. */
function networkForFork(
  parent: NetworkPolicy | undefined,
  { network, networkMask }: ForkInstanceRequest,
): NetworkPolicy | undefined {
  const replaced = (networkMask?.paths ?? []).map(networkFieldNamed);
  if (!network && replaced.length === 0) return parent;
  const given = network ?? create(NetworkPolicySchema);
  const kept = <Name extends keyof NetworkPolicy>(name: Name) =>
    replaced.includes(name) ? undefined : parent?.[name];
  const union = <T>(earlier: T[] = [], added: T[] = []) => [...new Set([...earlier, ...added])];
  return create(NetworkPolicySchema, {
    none: kept("none") || given.none,
    allowHostPorts: union(kept("allowHostPorts"), given.allowHostPorts),
    allowNets: union(kept("allowNets"), given.allowNets),
  });
}

function networkFieldNamed(path: string): string {
  const { fields } = NetworkPolicySchema;
  const field = fields.find(({ name }) => name === path.replace(/^network\./, ""));
  if (field) return field.localName;
  const names = fields.map(({ name }) => name).join(", ");
  throw invalid(`"${path}" cannot be in network_mask. The network has ${names}.`);
}
