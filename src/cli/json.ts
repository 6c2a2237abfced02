// The shapes that `--json` prints. Scripts rely on them, so a key may be added but never changed.

import {
  create,
  type DescEnum,
  type DescField,
  type DescMessage,
  type Message,
  type MessageInitShape,
} from "@bufbuild/protobuf";
import { type Timestamp, TimestampSchema } from "@bufbuild/protobuf/wkt";
import { NetworkPolicySchema } from "../gen/barista/node/v1alpha1/network_pb.js";
import type {
  Instance,
  InstanceStats,
  Operation,
  Template,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import {
  EgressPolicySchema,
  ErrorReasonSchema,
  InstancePolicySchema,
  InstanceSchema,
  InstanceStatsSchema,
  OciImageRefSchema,
  OperationSchema,
  SizeSchema,
  TemplateSchema,
  TtlAction,
  TtlActionSchema,
  UsageSchema,
} from "../gen/barista/node/v1alpha1/node_pb.js";
import { MountSchema } from "../gen/barista/node/v1alpha1/volumes_pb.js";

/**
 * A message with the proto's own field names. Protobuf's JSON does not fit, because `--json` has
 * 64-bit values as numbers, times as seconds since the epoch, and `null` for what is unset.
 */
export function jsonOf<Desc extends DescMessage>(
  schema: Desc,
  init?: MessageInitShape<Desc>,
): Record<string, unknown> {
  const message = create(schema, init);
  return Object.fromEntries(
    schema.fields.map((field) => [
      field.name,
      fieldJson(field, Reflect.get(message, field.localName)),
    ]),
  );
}

function fieldJson(field: DescField, value: unknown): unknown {
  if (value === undefined) return null;
  if (Array.isArray(value)) return value.map((item) => fieldJson(field, item));
  if (field.enum) return enumName(field.enum, Number(value));
  if (field.message === TimestampSchema) return Number((value as Timestamp).seconds);
  if (field.message) return jsonOf(field.message, value as Message);
  return typeof value === "bigint" ? Number(value) : value;
}

/** The full name of an enum value, or its number if only a newer node knows it. */
export function enumName(schema: DescEnum, value: number): string {
  return schema.value[value]?.name ?? String(value);
}

export function operationJson(operation: Operation) {
  const { error, image, removed, actual_fork_mode, current_step, progress, ...same } = jsonOf(
    OperationSchema,
    operation,
  );
  return {
    ...same,
    reason: operation.error ? enumName(ErrorReasonSchema, operation.error.reason) : null,
    message: operation.error?.message ?? null,
    actual_fork_mode: operation.actualForkMode ? actual_fork_mode : null,
    wake_kind: operation.wakeKind ? same.wake_kind : null,
    digest: operation.image?.digest ?? null,
    removed: removed ?? undefined,
  };
}

export function instanceJson(instance: Instance) {
  const { spec, policy, network, failure } = instance;
  const {
    spec: _spec,
    policy: _policy,
    process: _process,
    ...same
  } = jsonOf(InstanceSchema, instance);
  const action = (chosen?: TtlAction) => enumName(TtlActionSchema, chosen || TtlAction.PAUSE);
  return {
    instance_id: spec?.instanceId,
    ...jsonOf(InstancePolicySchema, policy),
    ...same,
    ...jsonOf(OciImageRefSchema, spec?.template?.oci),
    ...workloadOf(instance),
    standby_seconds: policy?.standbySeconds ?? 0,
    ttl_action: action(policy?.ttlAction),
    deadline_action: action(policy?.deadlineAction),
    idle_action: spec?.idleAction === undefined ? null : action(spec.idleAction),
    labels: spec?.labels,
    mounts: spec?.mounts.map((it) => jsonOf(MountSchema, it)),
    address: network?.address ?? null,
    network: jsonOf(NetworkPolicySchema, spec?.network),
    egress: spec?.egress ? jsonOf(EgressPolicySchema, spec.egress) : null,
    failure: failure
      ? { reason: enumName(ErrorReasonSchema, failure.reason), message: failure.message }
      : null,
  };
}

/** What the instance runs. Before its image is read, and after a destroy, only the spec's part is known. */
export function workloadOf({ process, spec }: Instance) {
  const { startCmd = [], args = [], user = "", workdir = "" } = process ?? spec?.process ?? {};
  return { command: [...startCmd, ...args], user: user || (process ? "root" : ""), workdir };
}

export function templateJson(template: Template) {
  return { ...jsonOf(TemplateSchema, template), ...jsonOf(OciImageRefSchema, template.image) };
}

export function statsJson(stats: InstanceStats) {
  const { usage: _, ...same } = jsonOf(InstanceStatsSchema, stats);
  return {
    ...same,
    ...jsonOf(UsageSchema, stats.usage),
    disk: jsonOf(SizeSchema, stats.usage?.disk),
  };
}
