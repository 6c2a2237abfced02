import { create, isFieldSet } from "@bufbuild/protobuf";
import { type Timestamp, timestampMs } from "@bufbuild/protobuf/wkt";
import { invalid } from "../../core/errors.js";
import { PORT_MARK } from "../../core/http-headers.js";
import { checkName } from "../../core/names.js";
import type {
  ForkInstanceRequest,
  InstancePolicy,
  UpdateInstanceRequest,
} from "../../gen/barista/node/v1alpha1/node_pb.js";
import { InstancePolicySchema, TtlAction } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { InstanceRecord } from "../../journal/records.js";
import { idOf } from "../../journal/records.js";
import type { Transaction } from "../../journal/transaction.js";
import { isChange } from "./network.js";
import { changePorts, checkPorts } from "./published-ports.js";

const LAST_TIME_MS = Date.UTC(9999, 11, 31);

/** Refuses settings that the instance cannot have, and returns them as they are stored. */
export function checkPolicy(
  tx: Transaction,
  { instanceId, project }: { instanceId: string; project: string },
  policy: InstancePolicy,
) {
  const name = policy.name.toLowerCase();
  if (name) checkName(name, "an instance");
  const namesake = name && tx.read.of(project).findInstance(name);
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
  if (!/^[\w.:[\]-]{0,255}$/.test(policy.hostHeader.replaceAll(PORT_MARK, "1")))
    throw invalid(
      `The host header must be a host name, with a port or ${PORT_MARK} if it needs one.`,
    );
  return { ...policy, name };
}

export function checkFuture(
  { nowMs }: Transaction,
  what: string,
  time: Timestamp | undefined,
): void {
  if (!time || (timestampMs(time) > nowMs && timestampMs(time) <= LAST_TIME_MS)) return;
  const now = new Date(nowMs).toISOString();
  throw invalid(`${what} must lie between now (${now} on the node) and the year 9999.`);
}

/** The policy once the fields that the request's mask names are set, and its ports are changed. */
export function updatedPolicy(
  tx: Transaction,
  record: InstanceRecord,
  request: UpdateInstanceRequest,
): InstancePolicy {
  const fields = (request.updateMask?.paths ?? []).map(fieldNamed);
  if (
    fields.length + request.portChanges.length === 0 &&
    !isChange(request) &&
    !changesSpec(request)
  ) {
    throw invalid(`Name what to change in update_mask: ${FIELD_NAMES}.`);
  }
  const given = create(InstancePolicySchema, request.policy && pick(request.policy, fields));
  const { project } = record.instance;
  const checked = pick(checkPolicy(tx, { instanceId: idOf(record), project }, given), fields);
  const policy = { ...create(InstancePolicySchema, record.instance.policy), ...checked };
  return { ...policy, ports: changePorts(policy.ports, request.portChanges) };
}

export function changesSpec({ labels, removeLabels, env }: UpdateInstanceRequest): boolean {
  return Object.keys({ ...labels, ...env }).length + removeLabels.length > 0;
}

/** A fork sleeps and wakes as its parent does, apart from whatever the request sets. */
export function policyForFork(
  parent: InstancePolicy | undefined,
  { policy = create(InstancePolicySchema), policyMask, portChanges }: ForkInstanceRequest,
): InstancePolicy {
  const setFields = InstancePolicySchema.fields.filter((field) => isFieldSet(policy, field));
  const names = policyMask?.paths ?? setFields.map(({ name }) => name);
  const inherited =
    parent &&
    pick(parent, [
      "ttlSeconds",
      "ttlAction",
      "standbySeconds",
      "ports",
      "wakeOnUse",
      "awakeWhileBusy",
      "hostHeader",
    ]);
  const own = create(InstancePolicySchema, {
    ...inherited,
    // A TTL that only the fork has must not destroy it unasked.
    ...(!parent?.ttlSeconds && { ttlAction: TtlAction.UNSPECIFIED }),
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
