import { create, isFieldSet } from "@bufbuild/protobuf";
import { timestampMs } from "@bufbuild/protobuf/wkt";
import { invalid } from "../core/errors.js";
import { wrongState } from "../core/states.js";
import {
  ErrorReason,
  type ForkInstanceRequest,
  type InstancePolicy,
  InstancePolicySchema,
  InstanceState,
  TtlAction,
  type UpdateInstanceRequest,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { idOf } from "../journal/records.js";
import type { Transaction } from "../journal/transaction.js";
import type { Services } from "./services.js";
import { checkName } from "./spec-checks.js";

const LAST_DEADLINE_MS = Date.UTC(9999, 11, 31);

/** Refuses settings that the instance cannot have, and returns them as they are stored. */
export function checkPolicy(tx: Transaction, instanceId: string, policy: InstancePolicy) {
  const name = policy.name.toLowerCase();
  if (name) checkName(name, "an instance");
  const namesake = name && tx.read.findInstance(name);
  if (namesake && idOf(namesake) !== instanceId) {
    throw invalid(
      `The name "${name}" belongs to ${idOf(namesake)}. Destroy it, or choose another name.`,
    );
  }
  for (const action of [policy.ttlAction, policy.deadlineAction]) {
    if (!(action in TtlAction)) throw invalid(`The action ${action} is not known.`);
  }
  const deadlineMs = policy.deadline && timestampMs(policy.deadline);
  if (deadlineMs !== undefined && !(deadlineMs > tx.nowMs && deadlineMs <= LAST_DEADLINE_MS)) {
    const now = new Date(tx.nowMs).toISOString();
    throw invalid(`The deadline must lie between now (${now} on the node) and the year 9999.`);
  }
  return { ...policy, name };
}

/** Sets the fields that the mask names. It is no operation, since it has no effect but the record. */
export async function updatePolicy(services: Services, request: UpdateInstanceRequest) {
  const fields = (request.updateMask?.paths ?? []).map(fieldNamed);
  if (fields.length === 0) throw invalid(`Name what to change in update_mask: ${FIELD_NAMES}.`);
  const given = request.policy ?? create(InstancePolicySchema);
  const masked = (policy: InstancePolicy) => pick(policy, fields);

  return services.journal.commit((tx) => {
    const record = tx.edit(idOf(tx.read.instance(request.instanceId)));
    const { instance } = record;
    if (instance.state === InstanceState.DESTROYED) {
      throw wrongState(instance, "update", ErrorReason.INVALID_SPEC);
    }
    const checked = checkPolicy(tx, idOf(record), create(InstancePolicySchema, masked(given)));
    instance.policy = { ...create(InstancePolicySchema, instance.policy), ...masked(checked) };
    // A new TTL runs from now.
    if (fields.includes("ttlSeconds")) services.activity.forget(idOf(record));
    return record;
  });
}

/** A fork has its parent's TTL, and whatever the request sets. */
export function policyForFork(
  parent: InstancePolicy | undefined,
  { policy = create(InstancePolicySchema), policyMask }: ForkInstanceRequest,
): InstancePolicy {
  const setFields = InstancePolicySchema.fields.filter((field) => isFieldSet(policy, field));
  const names = policyMask?.paths ?? setFields.map(({ name }) => name);
  const inherited = { ttlSeconds: parent?.ttlSeconds, ttlAction: parent?.ttlAction };
  return create(InstancePolicySchema, { ...inherited, ...pick(policy, names.map(fieldNamed)) });
}

function pick(policy: InstancePolicy, fields: (keyof InstancePolicy)[]) {
  return Object.fromEntries(fields.map((it) => [it, policy[it]]));
}

const FIELD_NAMES = InstancePolicySchema.fields.map(({ name }) => name).join(", ");

function fieldNamed(path: string): keyof InstancePolicy {
  const field = InstancePolicySchema.fields.find(
    ({ name }) => name === path.replace(/^policy\./, ""),
  );
  if (field) return field.localName as keyof InstancePolicy;
  throw invalid(`"${path}" cannot be changed. The policy has ${FIELD_NAMES}.`);
}
