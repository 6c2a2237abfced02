import { create, isFieldSet } from "@bufbuild/protobuf";
import { type Timestamp, timestampMs } from "@bufbuild/protobuf/wkt";
import { invalid } from "../../core/errors.js";
import { wrongState } from "../../core/states.js";
import {
  ErrorReason,
  type ForkInstanceRequest,
  type InstancePolicy,
  InstancePolicySchema,
  InstanceState,
  type SetWakeRequest,
  TtlAction,
  type UpdateInstanceRequest,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { type InstanceRecord, idOf } from "../../journal/records.js";
import type { Transaction } from "../../journal/transaction.js";
import type { Services } from "../services.js";
import { changePorts, checkPorts } from "./published-ports.js";
import { checkName } from "./spec-checks.js";

const LAST_TIME_MS = Date.UTC(9999, 11, 31);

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
  checkFuture(tx, "The deadline", policy.deadline);
  checkPorts(policy.ports);
  return { ...policy, name };
}

function checkFuture({ nowMs }: Transaction, what: string, time: Timestamp | undefined): void {
  if (!time || (timestampMs(time) > nowMs && timestampMs(time) <= LAST_TIME_MS)) return;
  const now = new Date(nowMs).toISOString();
  throw invalid(`${what} must lie between now (${now} on the node) and the year 9999.`);
}

/** The record of an instance whose settings are to change. */
export function editLive(tx: Transaction, idOrName: string, action: string): InstanceRecord {
  const record = tx.edit(idOf(tx.read.instance(idOrName)));
  if (record.instance.state !== InstanceState.DESTROYED) return record;
  throw wrongState(record.instance, action, ErrorReason.INVALID_SPEC);
}

export function setAlarm({ journal }: Services, { instanceId, wakeAt }: SetWakeRequest) {
  return journal.commit((tx) => {
    const record = editLive(tx, instanceId, "set the alarm of");
    checkFuture(tx, "The time to wake", wakeAt);
    record.instance.wakeAt = wakeAt;
    return record;
  });
}

/** Sets the fields that the mask names. It is no operation, since it has no effect but the record. */
export async function updatePolicy(services: Services, request: UpdateInstanceRequest) {
  const fields = (request.updateMask?.paths ?? []).map(fieldNamed);
  if (fields.length + request.portChanges.length === 0) {
    throw invalid(`Name what to change in update_mask: ${FIELD_NAMES}.`);
  }
  const given = request.policy ?? create(InstancePolicySchema);
  const masked = (policy: InstancePolicy) => pick(policy, fields);

  return services.journal.commit((tx) => {
    const record = editLive(tx, request.instanceId, "update");
    const { instance } = record;
    const checked = checkPolicy(tx, idOf(record), create(InstancePolicySchema, masked(given)));
    const policy = { ...create(InstancePolicySchema, instance.policy), ...masked(checked) };
    instance.policy = { ...policy, ports: changePorts(policy.ports, request.portChanges) };
    // A new TTL runs from now.
    if (fields.includes("ttlSeconds")) services.activity.restartTtl(idOf(record));
    return record;
  });
}

/** A fork sleeps and wakes as its parent does, apart from whatever the request sets. */
export function policyForFork(
  parent: InstancePolicy | undefined,
  { policy = create(InstancePolicySchema), policyMask, portChanges }: ForkInstanceRequest,
): InstancePolicy {
  const setFields = InstancePolicySchema.fields.filter((field) => isFieldSet(policy, field));
  const names = policyMask?.paths ?? setFields.map(({ name }) => name);
  const inherited = parent && pick(parent, ["ttlSeconds", "ttlAction", "ports", "wakeOnUse"]);
  const own = create(InstancePolicySchema, {
    ...inherited,
    ...pick(policy, names.map(fieldNamed)),
  });
  // Changes are made to a map, in which a port that was given twice would go unnoticed.
  checkPorts(own.ports);
  return { ...own, ports: changePorts(own.ports, portChanges) };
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
